"""A one-node Ray cluster on loopback, which ends with `baton up` however that ends.

The cluster runs under a keeper process: this module, run as a program. The keeper adopts every orphan
below it, and kills all its descendants when its stdin closes. It has a process group of its own, so a
signal to the group of `baton up` leaves Ray running for the drain.

The head node is built from Ray's internals, which is one reason why Ray is pinned exactly.
"""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

from deploy.errors import DeployError

_PR_SET_CHILD_SUBREAPER = 36
_EXIT_TIMEOUT_S = 30


class PrivateRay:
    """Starts the cluster in the background. Call `environment.prepare_for_ray` first."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        self._keeper = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, process_group=0)

    def address(self) -> str:
        """Waits for the cluster to run. Call it once."""
        assert self._keeper.stdout
        outcome, _, detail = self._keeper.stdout.readline().strip().partition(" ")
        if outcome != "started":
            raise DeployError(f"cannot start Ray: {detail or 'its process ended'}")
        return detail

    def close(self) -> None:
        """Returns when all the cluster's processes have ended."""
        self._keeper.communicate()


def _start_head() -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.utils import get_num_cpus

    class Head(Node):
        def start_api_server(self, **_: Any) -> None:
            """Left out: even with the dashboard and usage reports off, it probes cloud metadata addresses."""

    logging.getLogger("ray").setLevel(logging.ERROR)
    parameters: dict[str, Any] = {
        "node_ip_address": "127.0.0.1",
        "num_cpus": min(get_num_cpus(override_docker_cpu_warning=True), len(os.sched_getaffinity(0))),
        "resources": {"TPU": 0},  # Ray would describe a TPU by asking the metadata address.
        "object_store_memory": 80 << 20,  # Ray's minimum is 75 MiB, and nothing large passes through it.
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        "_system_config": {
            "enable_metrics_collection": False,
            # Ray would start an idle Python process for each core.
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
            # Ray would kill an engine when other programs fill the machine's memory.
            "memory_monitor_refresh_ms": 0,
            # An engine's tensor-parallel ranks end with it, however it ends.
            "process_group_cleanup_enabled": True,
        },
    }
    return Head(RayParams(**parameters), head=True, shutdown_at_exit=False, spawn_reaper=True)


def _kill_descendants() -> None:
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while (processes := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)


def _keep() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        head = _start_head()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Adopted processes leave no zombies.
        print("started", head.gcs_address, flush=True)
        sys.stdin.read()
    except Exception as error:
        print("failed", *str(error).split(), flush=True)
    finally:
        _kill_descendants()
        os._exit(0)


if __name__ == "__main__":
    _keep()
