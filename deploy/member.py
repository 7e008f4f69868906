"""The supervisor's handle on one actor."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deploy import cluster, logs
from deploy.actor import Server
from deploy.plan import Node

_MAX_CAUSE_CHARS = 1000

# An actor reserves no CPU, so a small machine never leaves one waiting. Its threads serve the calls that
# block: `live`, and on the router also the wait for `baton down`, the connection and the drain.
_OPTIONS = {"num_cpus": 0, "max_concurrency": 4}
_Actor = ray.remote(Server)


class Member:
    """A named process on a chosen node. `actor` takes the calls of `Server`."""

    def __init__(
        self,
        name: str,
        node: Node,
        defaults: Mapping[str, str],
        *,
        overrides: Mapping[str, str] | None = None,
        gpus: float = 0,
    ) -> None:
        self.name = name
        self.node = node
        placement = NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = _OPTIONS | {"name": name, "num_gpus": gpus, "scheduling_strategy": placement}
        self.actor: Any = _Actor.options(**options).remote(name, defaults, overrides or {})

    def kill(self) -> None:
        ray.kill(self.actor)

    def explain(self, event: str, error: RayError) -> str:
        """Two lines: what happened and why, then where to read more."""
        log = cluster.log_directory() / f"{self.name}.log"
        if isinstance(error, RayTaskError):
            cause = str(error.cause)
        elif logged := logs.first_error(log):
            cause = f"its process ended, having logged {logged}"
        else:
            cause = "its process ended; it may have been killed"
        cause = " ".join(cause.split())[:_MAX_CAUSE_CHARS]
        return f"{self.name} {event}: {cause}\nIts log is {log} on {self.node.address}."
