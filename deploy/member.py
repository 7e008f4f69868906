"""Gives a member of the roster its process, and says why one has ended."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton import secret
from baton.config import Config
from baton.registry import Kind
from deploy import cluster, environment, logs
from deploy.actor import Recipe, Server
from deploy.plan import Node
from deploy.roster import Member, Roster

FACTORIES: dict[Kind, str] = {
    "prefill": "prefill.worker:PrefillWorker",
    "decode": "decode.worker:DecodeWorker",
    "store": "kvtransfer.store:Store",
    "router": "router.server:Router",
}
_MAX_CAUSE_CHARS = 1000
_Actor = ray.remote(Server)


def launch(member: Member, node: Node, roster: Roster, config: Config) -> Any:
    """The handle of a named, detached actor, which takes the calls of `Server`."""
    key, defaults = bytes.fromhex(roster.key), environment.node_defaults(node)
    overrides = {secret.VARIABLE: secret.derive(key), **environment.NO_PICKLE}
    arguments: tuple[Any, ...]
    if member.kind == "router":
        ports = roster.seats[member.seat].ports
        arguments = (config, roster.id, key, ports, roster.has_served, member.seat)
        overrides[environment.PLATFORM] = "cpu"
    elif member.kind == "store":
        arguments = (int(config.store.bytes), node.address)
    else:
        arguments = (member.id, config, node.address)
        overrides = config.pools[member.kind].env | overrides
        if not member.gpus:
            defaults = environment.cpu_worker_defaults(node, roster.ranks_by_node(config)[node.id])
        if config.kernel_cache:
            overrides = environment.kernel_caches(config.kernel_cache) | overrides
    rank = member.rank if member.group else None
    factory = FACTORIES[member.kind]
    recipe = Recipe(
        member.id, member.kind, roster.id, config, node.address, rank, factory, arguments, defaults, overrides
    )
    return _Actor.options(
        name=member.id,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,  # So a small machine never leaves one waiting.
        num_gpus=member.gpus,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
    ).remote(recipe)


def explain(member: Member, node: Node | None, roster: Roster, cause: str | None) -> str:
    """What happened and why, then where to read more. Without a `cause`, its process has ended."""
    event = "failed to start" if member.state == "starting" else "was killed" if cause else "died"
    if not node:
        return f"{member.title} {event}: its node is gone"
    log = cluster.log_directory(roster.id) / f"{member.id}.log"
    if not cause:
        logged = logs.first_error(log)
        cause = (
            f"its process ended, having logged {logged}"
            if logged
            else "its process ended; it may have been killed"
        )
    cause = " ".join(cause.split())[:_MAX_CAUSE_CHARS]
    return f"{member.title} {event}: {cause}\nIts log is {log} on {node.address}."
