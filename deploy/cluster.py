"""Connects to Ray: to the cluster around this process, or to a private one that ends with it.

The private cluster is built from Ray's internals, which is one reason why Ray is pinned exactly.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.node import Node as RayNode
from ray._private.parameter import RayParams
from ray._private.state import available_resources_per_node
from ray._private.utils import get_num_cpus

from deploy.errors import DeployError
from deploy.plan import Node

_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum is 75 MiB, and nothing large passes through it.
_EXIT_TIMEOUT_S = 10
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    # Ray would start an idle Python process for each core.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Ray would kill an engine when other programs fill the machine's memory.
    "memory_monitor_refresh_ms": 0,
    # An engine's tensor-parallel ranks end with it, however it ends.
    "process_group_cleanup_enabled": True,
}


class _Head(RayNode):
    def start_api_server(self, **_: Any) -> None:
        """Left out: even with the dashboard and usage reports off, it probes cloud metadata addresses."""


@contextmanager
def private_cluster() -> Iterator[str]:
    """Runs a one-node Ray cluster on loopback and yields its address.

    Enter it on the main thread: the kernel kills Ray's processes when the thread that started them ends,
    which is what cleans up after SIGKILL.
    """
    logging.getLogger("ray").setLevel(logging.ERROR)
    try:
        try:
            head = _Head(_head_parameters(), head=True, shutdown_at_exit=False, spawn_reaper=True)
        except Exception as error:
            raise DeployError(f"cannot start Ray: {error}") from error
        yield head.gcs_address
    finally:
        _kill_descendants()


def _head_parameters() -> RayParams:
    return RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=min(get_num_cpus(override_docker_cpu_warning=True), len(os.sched_getaffinity(0))),
        resources={"TPU": 0},  # Ray would describe a TPU by asking the metadata address.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config=dict(_SYSTEM_CONFIG),
    )


def _kill_descendants() -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_TIMEOUT_S)


def connect(address: str) -> None:
    """Makes this process a driver of the cluster at `address`."""
    if "://" in address:
        raise DeployError(
            f"RAY_ADDRESS is {address}, but `baton up` must run on one of the cluster's nodes\n"
            "Submit it with `ray job submit -- baton up`, or unset RAY_ADDRESS for a private cluster."
        )
    # Ray puts the driver's directory first on the actors' import path, where an `engine.py` or a
    # `router/` of the user's would hide ours.
    with chdir(Path(sys.executable).parent):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise DeployError(f"cannot join the Ray cluster at {address}: {error}") from error


def nodes() -> list[Node]:
    """The live nodes, this process's own first."""
    free = available_resources_per_node()
    found = [
        Node(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            cores=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            free_gpus=free.get(node["NodeID"], node["Resources"]).get("GPU", 0),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    here = ray.get_runtime_context().get_node_id()
    return sorted(found, key=lambda node: node.id != here)


def log_directory() -> Path:
    """Where the calling driver's or actor's job keeps its logs on this node."""
    logs = ray._private.worker._global_node.get_logs_dir_path()
    return Path(logs) / f"baton-{ray.get_runtime_context().get_job_id()}"
