"""What a placement costs a router that has 1,000 workers and 100,000 queued requests, and its memory.

The production dispatcher is driven directly, by workers that answer at once. Times are the thread's
CPU time, so that other processes count for less.
"""

import argparse
import random
import time
from collections import deque
from collections.abc import Iterator

import numpy as np
import psutil

from baton.config import RouterConfig
from baton.v1 import worker_pb2 as pb
from deploy.simulator.costs import V4_FLASH
from kvtransfer.names import NAME_BYTES
from router.dispatcher import Dispatcher
from router.orders import Start
from router.stream import Stream

FOOTPRINT = V4_FLASH.footprint(2)
TENANTS = 100
MAX_TOKENS = 131_072
# About 64 streams of these lengths fill a decoder.
DECODER_BLOCKS, MEAN_PROMPT_TOKENS, MEAN_OUTPUT_TOKENS = 2_900, 4_000, 600


class Rig:
    """A full cluster, a quarter of it prefill workers. Each turn ends a stream, which lets others start."""

    def __init__(self, workers: int, queued: int) -> None:
        self._random, self._queued, self._arrivals = random.Random(workers), queued, 0
        self._dispatcher = Dispatcher[None](
            RouterConfig(max_queued_requests=2 * queued, max_queued_tokens=1 << 40)
        )
        self._held: dict[str, dict[Stream, int]] = {}
        self._running = deque[Stream]()
        self._spent_ns = 0
        for number in range(workers):
            role = "decode" if number % 4 else "prefill"
            info = pb.WorkerInfo(
                id=f"{role}-{number}",
                role=role,
                block_tokens=FOOTPRINT.block_tokens,
                window_blocks=FOOTPRINT.window_blocks,
                max_requests=256,
                batch_tokens=8192,
            )
            self._held[info.id] = {}
            self._dispatcher.placement.join(info, self._load(info.id))
        self._decoders = workers - len(range(0, workers, 4))
        while self._refill() + self._start():
            pass
        self._random.shuffle(self._running)

    @property
    def streams_per_decoder(self) -> float:
        return len(self._running) / self._decoders

    def turn(self) -> tuple[int, int, int]:
        """How many streams started, and the nanoseconds spent in choosing and in all."""
        dispatcher, stream = self._dispatcher, self._running.popleft()
        decoder, output = stream.decoder, [0] * round(self._random.expovariate(1 / MEAN_OUTPUT_TOKENS))
        stream.output.extend(output[len(stream.output) :])
        del self._held[decoder][stream]
        load = self._load(decoder)
        began_ns = time.thread_time_ns()
        dispatcher.output(decoder, stream.ticket, [0], True, None)
        dispatcher.placement.report(decoder, load)
        self._spent_ns = time.thread_time_ns() - began_ns
        started = self._start()
        self._refill()
        return started, self._choosing_ns, self._spent_ns

    def tick_ns(self) -> int:
        for worker, member in self._dispatcher.placement.members.items():
            self._dispatcher.placement.report(worker, member.load)
        began_ns = time.thread_time_ns()
        self._dispatcher.tick()
        return time.thread_time_ns() - began_ns

    def _refill(self) -> int:
        missing = self._queued - len(self._dispatcher.queue)
        for _ in range(missing):
            self._arrivals += 1
            prompt_tokens = 1 + min(MAX_TOKENS // 2, round(self._random.expovariate(1 / MEAN_PROMPT_TOKENS)))
            tenant = f"tenant-{self._random.randrange(TENANTS)}"
            stream = Stream(str(self._arrivals), prompt_tokens, MAX_TOKENS, self._now_s, tenant=tenant)
            stream.names = [self._random.randbytes(NAME_BYTES) for _ in range((prompt_tokens - 1) // 256)]
            began_ns = time.thread_time_ns()
            self._dispatcher.retry_after_s(tenant, 1, stream.arrival_s)
            self._dispatcher.submit(stream)
            self._spent_ns += time.thread_time_ns() - began_ns
        return missing

    def _start(self) -> int:
        """Takes each stream that can start to its decoder's first tokens."""
        dispatcher = self._dispatcher
        began_ns = time.thread_time_ns()
        orders = dispatcher.decide(self._now_s)
        self._choosing_ns = time.thread_time_ns() - began_ns
        self._spent_ns += self._choosing_ns
        streams = [order.stream for order in orders if isinstance(order, Start) and order.source]
        for stream in streams:
            prefiller, decoder, ticket = stream.prefiller, stream.decoder, stream.ticket
            age = [0] * round(self._random.expovariate(1 / MEAN_OUTPUT_TOKENS))
            self._held[decoder][stream] = FOOTPRINT.blocks(stream.tokens + len(age))
            loads = [(worker, self._load(worker)) for worker in (decoder, prefiller)]
            kept = pb.Event(ticket=ticket, kind=pb.EVENT_KIND_KEPT, position=256 * len(stream.names))
            granted = pb.Event(ticket=ticket, kind=pb.EVENT_KIND_GRANTED)
            began_ns = time.thread_time_ns()
            for worker, load in loads:
                dispatcher.event(worker, granted)
                dispatcher.placement.report(worker, load)
            dispatcher.output(prefiller, ticket, [0], False, None)
            dispatcher.event(prefiller, kept)
            dispatcher.output(decoder, ticket, [0], False, None)
            self._spent_ns += time.thread_time_ns() - began_ns
            stream.output.extend(age)
            self._running.append(stream)
        return len(streams)

    @property
    def _now_s(self) -> float:
        return self._arrivals / 1000

    def _load(self, worker: str) -> pb.Load:
        held = self._held[worker]
        return pb.Load(running=len(held), room_blocks=max(0, DECODER_BLOCKS - sum(held.values()) - len(held)))


def costs_us(rig: Rig) -> Iterator[tuple[float, float]]:
    """For each placement: its part of the `decide` that made it, and of all work since the last that did."""
    total_ns = 0
    while True:
        started, choosing_ns, spent_ns = rig.turn()
        total_ns += spent_ns
        if started:
            yield from [(choosing_ns / started / 1000, total_ns / started / 1000)] * started
            total_ns = 0


def compare(sizes: list[int], queued: int, placements: int) -> None:
    rigs = [Rig(workers, queued) for workers in sizes]
    sources = [costs_us(rig) for rig in rigs]
    samples: list[list[tuple[float, float]]] = [[] for _ in rigs]
    for _ in range(placements // 500):  # In turns, so that the machine's noise falls on all alike.
        for source, taken in zip(sources, samples, strict=True):
            taken += (next(source) for _ in range(500))
    print("| Workers | Streams a decoder | Decision, p50 / p99 | With arrival, grants and end | Tick |")
    print("|---|---|---|---|---|")
    for workers, rig, taken in zip(sizes, rigs, samples, strict=True):
        columns = [*np.array(taken).T, [rig.tick_ns() / 1000 for _ in range(1000)]]
        cells = ["{:.0f} / {:.0f} µs".format(*np.percentile(column, [50, 99])) for column in columns]
        print(f"| {workers:,} | {rig.streams_per_decoder:.0f} | {' | '.join(cells)} |")


def watch_memory(workers: int, queued: int, turns: int) -> None:
    rig = Rig(workers, queued)
    for tenth in range(1, 11):
        for _ in range(turns // 10):
            rig.turn()
        resident_mb = psutil.Process().memory_info().rss / 1e6
        print(f"after {tenth * (turns // 10):,} streams: {resident_mb:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--queued", type=int, default=100_000)
    parser.add_argument("--placements", type=int, default=50_000, help="timed at each size")
    parser.add_argument("--long-run", type=int, metavar="STREAMS", help="watch memory instead")
    arguments = parser.parse_args()
    if arguments.long_run:
        watch_memory(max(arguments.workers), arguments.queued, arguments.long_run)
    else:
        compare(arguments.workers, arguments.queued, arguments.placements)


if __name__ == "__main__":
    main()
