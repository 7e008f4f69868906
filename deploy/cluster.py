"""This process's connection to Ray."""

import logging
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from deploy.errors import DeployError
from deploy.plan import Node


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
    node: Any = ray._private.worker.global_worker.node
    return Path(node.get_logs_dir_path()) / f"baton-{ray.get_runtime_context().get_job_id()}"
