"""A one-node Ray cluster on loopback, which lasts as long as its folder says.

The cluster runs under a keeper process: this module, run as a program. The keeper restarts Ray's head
(the GCS) if that dies, adopts every orphan below it, and in the end kills all its descendants. It has
a session of its own, so no signal meant for `baton up` reaches it.

The head keeps its state in RocksDB, in the folder. Ray can use Redis for that too, but then an outage
of Redis kills the head, and a Redis that comes back empty takes every actor with it.

The node is built from Ray's internals, which is one reason why Ray is pinned exactly.
"""

import ctypes
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from deploy import logs
from deploy.errors import DeployError
from deploy.folder import Folder

_PR_SET_CHILD_SUBREAPER = 36
_EXIT_TIMEOUT_S = 30
_POLL_S = 0.1
_RESTART_S = 1


def start(folder: Folder) -> str:
    """The address of the folder's cluster, which is started unless it runs. Prepare the environment first."""
    if not folder.is_kept():
        folder.ray_address.unlink(missing_ok=True)
        with folder.keeper_log.open("w") as log:
            command = [sys.executable, "-P", "-m", __name__, str(folder.path)]
            keeper = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        while keeper.poll() is None and not folder.ray_address.exists():
            time.sleep(_POLL_S / 2)
    while folder.is_kept() and not folder.ray_address.exists():  # A killed `baton up` may have just begun it.
        time.sleep(_POLL_S)
    if not folder.is_kept():
        raise DeployError(f"cannot start Ray: {logs.first_error(folder.keeper_log) or 'its process ended'}")
    return folder.ray_address.read_text()


def stop_unless_retained(folder: Folder) -> None:
    """Returns when all the cluster's processes have ended, if they are to."""
    if folder.is_retained():
        return
    if folder.is_kept():
        with suppress(ProcessLookupError, FileNotFoundError):
            os.kill(int(folder.keeper_pid.read_text()), signal.SIGTERM)
    folder.wait_for_end()


def start_node(head: bool, **parameters: Any) -> Any:
    """Starts a node's processes, which end with this one. `parameters` add to Ray's `RayParams`."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.utils import get_num_cpus

    class QuietNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Left out: even with the dashboard and usage reports off, it probes cloud metadata addresses."""

    logging.getLogger("ray").setLevel(logging.ERROR)
    defaults: dict[str, Any] = {
        "node_ip_address": "127.0.0.1",
        "num_cpus": min(get_num_cpus(override_docker_cpu_warning=True), len(os.sched_getaffinity(0))),
        "resources": {"TPU": 0},  # Ray would describe a TPU by asking the metadata address.
        "object_store_memory": 80 << 20,  # Ray's minimum is 75 MiB, and nothing large passes through it.
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
    }
    if head:
        defaults["_system_config"] = {
            "enable_metrics_collection": False,
            # Ray would start an idle Python process for each core.
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
            # Ray would kill an engine when other programs fill the machine's memory.
            "memory_monitor_refresh_ms": 0,
            # Ray first asks an actor that is to be killed, and a frozen one never answers.
            "kill_worker_timeout_milliseconds": 1000,
            # Ray would let any other program on the machine starve the engines.
            "worker_niceness": 0,
            # An engine's tensor-parallel ranks end with it, however it ends.
            "process_group_cleanup_enabled": True,
        }
    return QuietNode(RayParams(**defaults | parameters), head=head, shutdown_at_exit=False, spawn_reaper=True)


def restart_head(node: Any) -> None:
    """Starts a new GCS on the port and the storage of the node's dead one."""
    del node.all_processes["gcs_server"]
    node._gcs_address = node._gcs_client = None
    node.start_gcs_server()


def has_ended(node: Any, process: str) -> bool:
    return node.all_processes[process][0].process.poll() is not None


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while (processes := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)


def _keep(folder: Folder) -> None:
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    folder.keeper_pid.write_text(str(os.getpid()))
    while not folder.hold("keeper"):  # Someone is looking whether it is held.
        time.sleep(_POLL_S)
    try:
        shutil.rmtree(folder.head_state, ignore_errors=True)
        folder.head_state.mkdir()
        os.environ.pop("RAY_REDIS_ADDRESS", None)
        os.environ.update(RAY_gcs_storage="rocksdb", RAY_gcs_storage_path=str(folder.head_state))
        node = start_node(head=True)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Adopted processes leave no zombies.
        (draft := folder.path / "draft").write_text(node.gcs_address)
        draft.rename(folder.ray_address)
        while not has_ended(node, "raylet") and (folder.is_retained() or not folder.hold("supervisor")):
            if has_ended(node, "gcs_server"):
                print("Ray's head has died; restarting it", flush=True)
                restart_head(node)
                time.sleep(_RESTART_S)
            time.sleep(_POLL_S)
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_descendants()
        folder.release()
        shutil.rmtree(folder.head_state, ignore_errors=True)
        for path in (folder.ray_address, folder.token):
            path.unlink(missing_ok=True)
        os._exit(0)


if __name__ == "__main__":
    _keep(Folder(Path(sys.argv[1])))
