"""How much of a trace's prompts a simulated cluster reuses, beside one ideal cache of the same size.

The ideal cache holds body blocks only, each once, from the moment that their prompt arrives. It drops
the least recently used, and a prompt's end before its start.
"""

import argparse
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from baton.config import Config, StoreConfig
from deploy.simulator.costs import V4_FLASH
from deploy.simulator.replay import replay_of
from deploy.simulator.scenario import Request
from deploy.simulator.simulation import simulate
from deploy.simulator.traces import read_trace


def ideal_reuse(requests: Sequence[Request], rows: float) -> float:
    cache, hits = OrderedDict[tuple[int, int], None](), 0
    for request in requests:
        blocks = list(enumerate(request.block_ids or ()))
        hits += next((index for index, block in enumerate(blocks) if block not in cache), len(blocks))
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > rows:
            cache.popitem(last=False)
    return hits * V4_FLASH.block_tokens / sum(request.prompt_tokens for request in requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=8, help="of each role, each on a node of its own")
    parser.add_argument("--store-gib", type=int, nargs="+", default=[16, 64, 256], help="of each node")
    arguments = parser.parse_args()
    requests = read_trace(arguments.trace)
    print("| Store | All memory | Reused | Ideal | Share | Busiest P | Busiest D | First token, p50 / p99 |")
    print("|---|---|---|---|---|---|---|---|")
    for size in arguments.store_gib:
        config = Config(store=StoreConfig(bytes=size << 30))
        scenario = replay_of(requests, config, arguments.workers, arguments.workers)
        pools = sum(pool.workers * pool.blocks for pool in (scenario.prefill, scenario.decode))
        rows = pools + scenario.nodes * scenario.store_rows
        result, ideal = simulate(scenario), ideal_reuse(requests, rows)
        print(
            f"| {size} GiB | {rows * V4_FLASH.row_bytes / 2**30:,.0f} GiB | {result.reuse:.1%} | {ideal:.1%} "
            f"| {result.reuse / ideal:.0%} | {result.skew('prefill'):.2f} | {result.skew('decode'):.2f} "
            f"| {result.wait_s(50):.2f} / {result.wait_s(99):.2f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
