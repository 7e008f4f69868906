"""Decides which node runs each worker, or says why the pools do not fit. No I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from baton.config import Config, PoolConfig, Role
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


@dataclass(frozen=True)
class Slot:
    """A worker's place, and the GPUs that it reserves there: none on the CPU platform."""

    role: Role
    node: Node
    gpus: float


def plan(config: Config, nodes: Sequence[Node], *, force_cpu: bool = False) -> list[Slot]:
    """Places every worker. Reserve the slots in the order given: it is the order in which they fit."""
    if force_cpu or not any(node.gpus for node in nodes):
        return _spread_over_cores(config, nodes)
    return _pack_onto_gpus(config, nodes)


def least_busy(pool: PoolConfig, nodes: Sequence[Node], ranks_on: Counter[str]) -> Node:
    """The node for one more worker on the CPU platform, given the ranks on each node by its id."""
    # A node that declares no cores, as a head node often does, is a last resort.
    return min(
        nodes, key=lambda node: (not node.cores, (ranks_on[node.id] + pool.ranks) / max(node.cores, 1))
    )


def fitting(pool: PoolConfig, free_gpus: float) -> int:
    """How many more of the pool's workers fit a node."""
    share = round(pool.gpu_share * _GPU)
    return sum(free // share for free in _room_per_gpu(free_gpus)) // pool.ranks


def _spread_over_cores(config: Config, nodes: Sequence[Node]) -> list[Slot]:
    ranks_on = Counter[str]()
    slots = []
    for role, pool in config.pools.items():
        for _ in range(pool.replicas):
            node = least_busy(pool, nodes, ranks_on)
            ranks_on[node.id] += pool.ranks
            slots.append(Slot(role, node, gpus=0))
    return slots


def _pack_onto_gpus(config: Config, nodes: Sequence[Node]) -> list[Slot]:
    room = {node: _room_per_gpu(node.free_gpus) for node in nodes}
    slots = []
    for role, pool in sorted(config.pools.items(), key=lambda item: -item[1].gpus):
        share = round(pool.gpu_share * _GPU)
        for _ in range(pool.replicas):
            node = next((node for node in nodes if _take(room[node], pool.ranks, share)), None)
            if node is None:
                raise DeployError(_shortage(config, nodes))
            slots.append(Slot(role, node, pool.gpus))
    return slots


def _room_per_gpu(free_gpus: float) -> list[int]:
    whole, part = divmod(round(max(free_gpus, 0) * _GPU), _GPU)
    return [_GPU] * whole + [part]


def _take(room: list[int], count: int, share: int) -> bool:
    """Takes `share` from the `count` fullest GPUs that have it, or nothing if there are too few."""
    roomy = sorted((gpu for gpu, free in enumerate(room) if free >= share), key=room.__getitem__)
    if len(roomy) < count:
        return False
    for gpu in roomy[:count]:
        room[gpu] -= share
    return True


def _shortage(config: Config, nodes: Sequence[Node]) -> str:
    pools = config.pools
    needed = round(sum(pool.replicas * pool.gpus for pool in pools.values()), 4)
    free = round(sum(node.free_gpus for node in nodes), 4)
    parts = ", ".join(f"{role} {pool.replicas} x {pool.gpus:g}" for role, pool in pools.items())
    total = sum(node.gpus for node in nodes)
    facts = f"the pools need {needed:g} GPUs ({parts}) and the cluster has {free:g} free of {total}"
    if needed <= free:
        per_node = ", ".join(f"{node.free_gpus:g}" for node in nodes if node.gpus)
        return (
            f"{facts} (by node: {per_node}), but a worker cannot span nodes, nor a share span GPUs\n"
            "Add GPUs, or lower replicas, engine.tensor_parallel_size or gpu_share."
        )
    fix = "lower replicas or engine.tensor_parallel_size"
    per_gpu = -(-sum(pool.replicas for pool in pools.values()) // max(int(free), 1))
    if free >= 1 and per_gpu <= 100 and all(pool.ranks == 1 for pool in pools.values()):
        fix = f"let engines share one with `gpu_share: {100 // per_gpu / 100:g}` in both pools"
    return f"{facts}\nAdd GPUs, or {fix}."
