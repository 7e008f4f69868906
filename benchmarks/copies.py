"""Times a snapshot's copy between two pools, and to and from a store, beside one descriptor of as many bytes.

It uses the GPU if there is one. The other pool and the store are in a second process on this machine.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from baton.v1.transfer_pb2 import Region
from deploy.simulator.costs import V4_FLASH
from kvtransfer.agent import Agent
from kvtransfer.arena import create_arena, map_arena
from kvtransfer.layout import Span
from kvtransfer.memory import HostMemory, PoolMemory

ROWS = 1024


def pool() -> tuple[torch.Tensor, PoolMemory, Agent]:
    rows = torch.ones(
        ROWS, V4_FLASH.row_bytes, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu"
    )
    if rows.is_cuda:
        from kvtransfer.gpu_memory import GpuMemory

        memory: PoolMemory = GpuMemory(rows)
    else:
        memory = HostMemory(rows.numpy())
    return rows, memory, Agent(memory.address, memory.size_bytes, memory.gpu)


def be_the_peer(pipe: Connection) -> None:
    _rows, _, agent = pool()
    _arena, agent.region.path = create_arena(ROWS * V4_FLASH.row_bytes)
    pipe.send_bytes(agent.region.SerializeToString())
    pipe.poll(None)  # Until the other end closes.


def scattered(tokens: int) -> list[Span]:
    """The worst case: no two blocks are neighbours at both ends."""
    groups = [number for number, group in enumerate(V4_FLASH.groups) for _ in group.live(tokens)]
    sources, destinations = (random.sample(range(ROWS), len(groups)) for _ in range(2))
    return V4_FLASH.spans(zip(sources, destinations, groups, strict=True))


def rate(copy: Callable[[list[Span]], None], spans: list[Span], repeats: int) -> float:
    """The median, in GB/s."""
    seconds = []
    for _ in range(repeats + 1):
        began_s = time.perf_counter()
        copy(spans)
        seconds.append(time.perf_counter() - began_s)
    return sum(span.length for span in spans) / statistics.median(seconds[1:]) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8_000, 32_000, 128_000])
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=be_the_peer, args=(theirs,), daemon=True).start()
    theirs.close()
    _rows, memory, agent = pool()
    agent.connect(peer := Region.FromString(ours.recv_bytes()))
    memory.pin(store := map_arena(peer))
    links: dict[str, Callable[[list[Span]], None]] = {
        "Pool to pool": lambda spans: agent.read(peer, spans),
        "Pool to store": lambda spans: memory.copy(store, spans, outward=True),
        "Store to pool": lambda spans: memory.copy(store, spans, outward=False),
    }
    print("| Copy | Tokens | Descriptors | GB/s | As one descriptor | Share |\n|---|---|---|---|---|---|")
    for name, copy in links.items():
        for tokens in arguments.tokens:
            spans = scattered(tokens)
            whole = [Span(0, 0, sum(span.length for span in spans))]
            real, best = (rate(copy, each, arguments.repeats) for each in (spans, whole))
            print(f"| {name} | {tokens:,} | {len(spans)} | {real:.1f} | {best:.1f} | {real / best:.0%} |")


if __name__ == "__main__":
    main()
