"""Stops a whole cluster: the routers drain, the workers close, and every actor is killed.

An actor of its own does it, so that a stop needs no supervisor and goes on if `baton up` is killed.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deploy import cluster, record
from deploy.folder import Folder

NAME = "teardown"
CLOSE_S = 10
_POLL_S = 0.1


class _Teardown:
    def __init__(self) -> None:
        try:
            if roster := record.load():
                actors = cluster.actors()
                for kinds, timeout_s in (
                    (["router"], roster.drain_s + CLOSE_S),
                    (["prefill", "decode"], CLOSE_S),
                ):
                    leaving = _tell_to_leave(actors, kinds)
                    wait_for_end(leaving, timeout_s)
            kill_all()
        finally:
            os._exit(0)


def begin() -> Any:
    """Starts the stop unless it is under way. Returns the actor that ends when it is complete."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    options = {"lifetime": "detached", "get_if_exists": True, "num_cpus": 0, "scheduling_strategy": here}
    actor = ray.remote(_Teardown).options(name=NAME, **options).remote()
    _tell_to_leave(cluster.actors(), ["router"])  # New requests are refused before that actor has started.
    return actor


def begin_when_unsupervised() -> None:
    """For a router that was asked to stop the cluster. A living supervisor hears of it and does so."""
    while record.is_claimed():
        time.sleep(1)
    begin()


def kill_all() -> None:
    """Ends every server at once, and forgets the cluster."""
    roster = record.load()
    actors = [actor for name, actor in cluster.actors().items() if name != NAME]
    for actor in actors:
        ray.kill(actor)
    wait_for_end(actors, CLOSE_S)
    record.delete()
    if roster and roster.private_folder:
        Folder(Path(roster.private_folder)).release()


def wait_for_end(
    actors: Iterable[Any], timeout_s: float, give_up: Callable[[], bool] = lambda: False
) -> None:
    deadline = time.monotonic() + timeout_s
    calls = {actor.__ray_ready__.remote(): actor for actor in actors}
    while calls and time.monotonic() < deadline and not give_up():
        time.sleep(_POLL_S)
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            actor = calls.pop(call)
            with suppress(RayError):
                try:
                    ray.get(call)
                except (ActorDiedError, ActorUnschedulableError):
                    continue
            calls[actor.__ray_ready__.remote()] = actor


def _tell_to_leave(actors: dict[str, Any], kinds: list[str]) -> list[Any]:
    chosen = [actor for name, actor in actors.items() if name.partition("-")[0] in kinds]
    for actor in chosen:
        actor.leave.remote(alone=False)
    return chosen
