"""Decides which node runs each worker, or says why the pools do not fit. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from baton.config import Config, PoolConfig, Role, RouterConfig
from deploy.errors import DeployError

# Ray counts resources in ten-thousandths. Integers in that unit let ten shares of 0.1 fill a GPU exactly.
_GPU = 10_000


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: int
    gpus: int = 0
    free_gpus: float = 0
    draining: bool = False
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Slot:
    """A group's place: each rank's node, and the GPUs that it reserves there. None on the CPU platform."""

    role: Role
    nodes: Sequence[Node]
    gpus: float


def plan(config: Config, nodes: Sequence[Node], *, force_cpu: bool = False) -> list[Slot]:
    """Places every worker. Reserve the slots in the order given: it is the order in which they fit."""
    for name in ("prefill", "decode", "router"):
        if not eligible(section := getattr(config, name), nodes):
            raise DeployError(_unmatched(name, section.node_labels, nodes))
    if force_cpu or not any(node.gpus for node in nodes):
        return _spread_over_cores(config, nodes)
    return _pack_onto_gpus(config, nodes)


def eligible(pool: PoolConfig | RouterConfig, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if pool.node_labels.items() <= node.labels.items()]


def least_busy(pool: PoolConfig, nodes: Sequence[Node], ranks_on: Counter[str]) -> list[Node]:
    """The nodes for one more group on the CPU platform. Adds it to the ranks on each node, by its id."""
    chosen = []
    for _ in range(pool.group_size):
        # A node that declares no cores, as a head node often does, is a last resort.
        node = min(nodes, key=lambda n: (not n.cores, (ranks_on[n.id] + pool.ranks) / max(n.cores, 1)))
        ranks_on[node.id] += pool.ranks
        chosen.append(node)
    return chosen


def ranks_per_node(pool: PoolConfig, nodes: Sequence[Node]) -> int:
    """A group takes as few nodes as the hardware allows, in equal parts: all-to-all kernels assume that."""
    most = max((node.gpus for node in nodes), default=0) // pool.ranks
    return next((n for n in range(min(most, pool.group_size), 0, -1) if not pool.group_size % n), 1)


def with_room(pool: PoolConfig, nodes: Sequence[Node], room: Mapping[str, int]) -> list[Node]:
    """The node of each rank of one more group, or none. `room` is how many workers fit each node."""
    each = ranks_per_node(pool, nodes)
    chosen = [node for node in nodes if room[node.id] >= each for _ in range(each)][: pool.group_size]
    return chosen if len(chosen) == pool.group_size else []


def fitting(pool: PoolConfig, free_gpus: float) -> int:
    """How many more of the pool's workers fit a node."""
    return _fitting(pool, _room_per_gpu(free_gpus))


def _fitting(pool: PoolConfig, room: Sequence[int]) -> int:
    return sum(free // _share(pool) for free in room) // pool.ranks


def _share(pool: PoolConfig) -> int:
    return round(pool.gpu_share * _GPU)


def _spread_over_cores(config: Config, nodes: Sequence[Node]) -> list[Slot]:
    ranks_on = Counter[str]()
    return [
        Slot(role, least_busy(pool, eligible(pool, nodes), ranks_on), gpus=0)
        for role, pool in config.pools.items()
        for _ in range(pool.replicas)
    ]


def _pack_onto_gpus(config: Config, nodes: Sequence[Node]) -> list[Slot]:
    room = {node.id: _room_per_gpu(node.free_gpus) for node in nodes}
    slots = []
    for role, pool in sorted(config.pools.items(), key=lambda item: _freedom(item[1])):
        hosts = eligible(pool, nodes)
        fits = {node.id: _fitting(pool, room[node.id]) for node in hosts}
        for _ in range(pool.replicas):
            if not (chosen := with_room(pool, hosts, fits)):
                raise DeployError(_shortage(config, nodes, role))
            for node in chosen:
                _take(room[node.id], pool.ranks, _share(pool))
                fits[node.id] -= 1
            slots.append(Slot(role, chosen, pool.gpus))
    return slots


def _freedom(pool: PoolConfig) -> tuple[bool, float]:
    """The pool that has the least chooses first."""
    return not pool.node_labels, -pool.gpus * pool.group_size


def _room_per_gpu(free_gpus: float) -> list[int]:
    whole, part = divmod(round(max(free_gpus, 0) * _GPU), _GPU)
    return [_GPU] * whole + [part]


def _take(room: list[int], count: int, share: int) -> None:
    """Takes `share` from the `count` fullest GPUs that have it."""
    roomy = sorted((gpu for gpu, free in enumerate(room) if free >= share), key=room.__getitem__)
    for gpu in roomy[:count]:
        room[gpu] -= share


def _unmatched(name: str, labels: Mapping[str, str], nodes: Sequence[Node]) -> str:
    found = sorted({f"{key}={node.labels[key]}" for node in nodes for key in labels if key in node.labels})
    return (
        f"{name}.node_labels: no node has all of {labels}; found {', '.join(found) or 'none of these keys'}\n"
        "Start the nodes with `ray start --labels KEY=VALUE`, or change the setting."
    )


def _shortage(config: Config, nodes: Sequence[Node], short: Role) -> str:
    pools = config.pools
    needed = round(sum(pool.replicas * pool.group_size * pool.gpus for pool in pools.values()), 4)
    free = round(sum(node.free_gpus for node in nodes), 4)
    parts = ", ".join(
        f"{role} {pool.replicas} x {pool.group_size * pool.gpus:g}" for role, pool in pools.items()
    )
    total = sum(node.gpus for node in nodes)
    facts = f"the pools need {needed:g} GPUs ({parts}) and the cluster has {free:g} free of {total}"
    if needed <= free:
        hosts = eligible(pool := pools[short], nodes)
        per_node = ", ".join(f"{node.free_gpus:g}" for node in hosts if node.gpus) or "none"
        rule = "a worker cannot span nodes, nor a share span GPUs"
        if pool.group_size > 1:
            rule = (
                f"a {short} group takes {ranks_per_node(pool, hosts) * pool.ranks} GPUs on each of its nodes"
            )
        where = f"node that has {short}.node_labels" if pool.node_labels else "node"
        return (
            f"{facts} (by {where}: {per_node}), but {rule}\n"
            "Add GPUs, or lower replicas, the engine's parallel sizes or gpu_share."
        )
    fix = "lower replicas or the engine's parallel sizes"
    per_gpu = -(-sum(pool.replicas for pool in pools.values()) // max(int(free), 1))
    if free >= 1 and per_gpu <= 100 and all(pool.ranks * pool.group_size == 1 for pool in pools.values()):
        fix = f"let engines share one with `gpu_share: {100 // per_gpu / 100:g}` in both pools"
    return f"{facts}\nAdd GPUs, or {fix}."
