"""How far the simulator is from a real cluster.

Starts tiny-v4 on the CPU, fits the step costs to requests that never wait, and then gives both the
real cluster and the simulator an overload that the fit has not seen.
"""

import argparse
import asyncio
import dataclasses
import os
import random
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import numpy as np

import machine
from baton.client import AsyncClient
from deploy.simulator import scenario
from deploy.simulator.costs import H200, V4_FLASH, Costs, Step
from deploy.simulator.result import percentile
from deploy.simulator.simulation import simulate
from kvtransfer.layout import Layout, blocks_for
from measures import Trace
from profiles import CPU
from system import Rig
from system_baton import Baton
from workloads import Request, Workloads

BATCH_TOKENS = CPU.roles["prefill"]["max_num_batched_tokens"]
# tiny-v4 has V4-Flash's groups, in narrower rows.
LAYOUT = Layout(
    CPU.block_bytes,
    tuple(
        dataclasses.replace(group, width_bytes=group.width_bytes * CPU.block_bytes // V4_FLASH.row_bytes)
        for group in V4_FLASH.groups
    ),
)
FIT_PROMPTS = (30, 150, 300, 500, 700, 950)
# Requests that decode together, and their prompts' tokens.
FIT_BATCHES = ((1, 30), (1, 700), (2, 400), (3, 700), (4, 30), (5, 400), (6, 30))
FIT_OUTPUT_TOKENS = 200
ARRIVAL_GAP_S = 0.25
FIGURES = (
    "output tokens/s",
    "completion p50, s",
    "completion p90, s",
    "first token p50, s",
    "first token p90, s",
    "worst stall, s",
    "retractions",
)


class Comparison:
    def __init__(self, system: Baton, pools: dict[str, scenario.Pool]) -> None:
        self._system, self._pools = system, pools
        self._workloads = Workloads(CPU, "simulator error")
        # The simulated router starts with what the real one has seen.
        self._history: list[int] = []

    async def fit(self) -> Costs:
        await self._run([self._workloads.request(tokens, 8) for tokens in FIT_PROMPTS])  # A warm-up.
        alone = [(await self._run([self._workloads.request(tokens, 3)]))[0] for tokens in FIT_PROMPTS * 2]
        prefill = _fit_step(
            [(blocks_for(tokens, BATCH_TOKENS), tokens, tokens**2 / 2) for tokens in FIT_PROMPTS * 2],
            [trace.tokens_s[0] - trace.sent_s for trace in alone],
        )
        steps_s = []
        for count, tokens in FIT_BATCHES:
            traces = await self._run(
                [self._workloads.request(tokens, FIT_OUTPUT_TOKENS) for _ in range(count)]
            )
            start_s, end_s = max(t.tokens_s[1] for t in traces), min(t.tokens_s[-1] for t in traces)
            together = [time_s for time_s in traces[0].tokens_s if start_s <= time_s <= end_s]
            if len(together) < 10:
                raise RuntimeError(f"{count} requests of {tokens} tokens hardly decoded together")
            steps_s.append(float(np.diff(together).mean()))
        decode = _fit_step(
            [(1, n, n * (tokens + FIT_OUTPUT_TOKENS / 2)) for n, tokens in FIT_BATCHES], steps_s
        )
        move_s = statistics.median(t.gaps_s[0] - decode.seconds(1, len(t.request.prompt)) for t in alone)
        return dataclasses.replace(
            H200, prefill=prefill, decode=decode, move_s=max(0, move_s), hand_off_token_s=0
        )

    async def compare(self, costs: Costs, count: int, seed: int) -> tuple[list[float], list[float]]:
        """The real and the simulated FIGURES, for streams that the pool admits and then cannot hold."""
        rng, limit = random.Random(seed), CPU.engine["max_model_len"]
        sizes = [(rng.randint(440, 490), rng.randint(350, 520)) for _ in range(count)]
        result = simulate(
            scenario.Scenario(
                [scenario.Request(number * ARRIVAL_GAP_S, *size) for number, size in enumerate(sizes)],
                self._pools["prefill"],
                self._pools["decode"],
                store_rows=CPU.store // LAYOUT.row_bytes,
                batch_tokens=BATCH_TOKENS,
                steps_in_flight=1,
                layout=LAYOUT,
                costs=costs,
                history=self._history,
                check_stalls=False,
            )
        )
        simulated = [result.tokens_per_s, *map(result.completion_s, (50, 90)), *map(result.wait_s, (50, 90))]
        simulated += [result.worst_gap_s, result.counts["retractions"]]

        before = await self._system.counters()
        requests = [self._workloads.request(prompt, output, limit - prompt) for prompt, output in sizes]
        traces = await self._run(requests, ARRIVAL_GAP_S)
        growth = await self._system.counters() - before
        duration_s = max(trace.tokens_s[-1] for trace in traces) - traces[0].sent_s
        real = [sum(output for _, output in sizes) / duration_s]
        for position in (-1, 0):
            real += [percentile([t.tokens_s[position] - t.sent_s for t in traces], p) for p in (50, 90)]
        real += [max(max(t.gaps_s) for t in traces), growth["baton_retractions_total"]]
        return real, simulated

    async def _run(self, requests: Sequence[Request], gap_s: float = 0) -> list[Trace]:
        async def one(number: int, request: Request) -> Trace:
            await asyncio.sleep(number * gap_s)
            await self._system.generate(trace := Trace(request))
            self._history.append(request.output_tokens)
            return trace

        return await asyncio.gather(*(one(number, request) for number, request in enumerate(requests)))


def _fit_step(terms: Sequence[tuple[float, float, float]], seconds: Sequence[float]) -> Step:
    """Least squares, leaving out any term that would come out negative."""
    matrix = np.array(terms, dtype=float)
    while (factors := np.linalg.lstsq(matrix, seconds)[0]).min() < -1e-12:
        matrix[:, factors.argmin()] = 0
    return Step(*factors.clip(0).tolist())


async def run(count: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        async with aiohttp.ClientSession() as http:
            system = Baton(Rig(CPU, CPU.prepare_model(Path(scratch)), Path(scratch), http), {})
            try:
                await system.start()
                async with AsyncClient(system.grpc_address) as client:
                    workers = (await client.status()).workers
                seats = CPU.engine["max_num_seqs"]
                comparison = Comparison(
                    system, {w.role: scenario.Pool(1, w.total_blocks, seats) for w in workers}
                )
                costs = await comparison.fit()
                print(f"Fitted: {costs}", flush=True)
                for seed in range(rounds):
                    _print(*await comparison.compare(costs, count, seed))
            finally:
                await system.stop()


def _print(real: list[float], simulated: list[float]) -> None:
    print(f"\nLoad average: {os.getloadavg()[0]:.1f}\n\n| | Real | Simulated | Error |\n|---|---|---|---|")
    for name, measured, predicted in zip(FIGURES, real, simulated, strict=True):
        error = f"{predicted / measured - 1:+.0%}" if measured else ""
        print(f"| {name} | {measured:.3g} | {predicted:.3g} | {error} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=12, help="in each overload; the pool holds six")
    parser.add_argument("--rounds", type=int, default=2, help="overloads, each with other lengths")
    arguments = parser.parse_args()
    print(f"{machine.facts()}\nLoad average before the start: {os.getloadavg()[0]:.1f}", flush=True)
    asyncio.run(run(arguments.requests, arguments.rounds))


if __name__ == "__main__":
    main()
