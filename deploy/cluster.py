"""This process's connection to Ray."""

import logging
import sys
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node, state

from deploy.errors import DeployError
from deploy.plan import Node


def connect(address: str, namespace: str) -> None:
    """Makes this process a driver of the Ray cluster at `address`. A Baton cluster has a namespace there."""
    if "://" in address:
        raise DeployError(
            f"RAY_ADDRESS is {address}, but `baton up` must run on one of the cluster's nodes\n"
            "Submit it with `ray job submit -- baton up`, or unset RAY_ADDRESS for a private cluster."
        )
    # Ray would report each member's end, a drained one's too, as a crash and perhaps for lack of memory.
    ray._private.worker.listen_error_messages = lambda *_: None
    # Ray puts the driver's directory first on the actors' import path, where an `engine.py` or a
    # `router/` of the user's would hide ours.
    with chdir(Path(sys.executable).parent):
        try:
            ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise DeployError(f"cannot join the Ray cluster at {address}: {error}") from error


def nodes() -> list[Node]:
    """The live nodes, this process's own first."""
    free, draining = available_resources_per_node(), state.get_draining_nodes()
    found = [
        Node(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            cores=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            free_gpus=free.get(node["NodeID"], node["Resources"]).get("GPU", 0),
            draining=node["NodeID"] in draining,
            labels=node["Labels"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    here = ray.get_runtime_context().get_node_id()
    return sorted(found, key=lambda node: node.id != here)


def actors() -> dict[str, Any]:
    """The living actors of this namespace, by name."""
    found = {}
    for name in ray.util.list_named_actors():
        with suppress(ValueError):  # It has just ended.
            found[name] = ray.get_actor(name)
    return found


def log_directory(cluster_id: str) -> Path:
    """Where a cluster keeps its logs on this node."""
    node: Any = ray._private.worker.global_worker.node
    return Path(node.get_logs_dir_path()) / f"baton-{cluster_id}"
