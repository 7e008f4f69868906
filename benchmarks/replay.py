"""The first requests of public traces, at ever higher rates."""

import asyncio
from collections.abc import Sequence
from functools import partial

from deploy.simulator import scenario
from deploy.simulator.traces import read_trace
from ladder import climb
from measures import Trace
from profiles import BLOCK_TOKENS
from report import Result
from sending import send
from system import System
from workloads import Request, Workloads


async def traces(system: System, workloads: Workloads, result: Result) -> None:
    profile = workloads.profile
    for part in profile.traces:
        recorded = read_trace(part.path)[: part.requests or profile.trace_requests]
        loads = {
            f"{rate:g} a second": partial(_replay, system, workloads, recorded, rate)
            for rate in part.rates or profile.rates
        }
        await climb(system, loads, result, prefix=f"{part.path.name.partition('.')[0]}: ")


def requests_like(recorded: Sequence[scenario.Request], workloads: Workloads) -> list[Request]:
    """New tokens, in blocks that are shared as the trace's are. Lengths are cut to fit the context."""
    blocks: dict[tuple[int, int], list[int]] = {}
    context, requests = workloads.profile.engine["max_model_len"], []
    for one in recorded:
        output_tokens = max(2, min(one.output_tokens, context // 4))
        prompt_tokens, known = min(one.prompt_tokens, context - output_tokens), []
        for block in enumerate((one.block_ids or ())[: prompt_tokens // BLOCK_TOKENS]):
            if block not in blocks:
                blocks[block] = workloads.request(BLOCK_TOKENS, 1).prompt
            known += blocks[block]
        requests.append(workloads.after(known, prompt_tokens - len(known), output_tokens))
    return requests


async def _replay(
    system: System,
    workloads: Workloads,
    recorded: Sequence[scenario.Request],
    rate: float,
    traces: list[Trace],
) -> None:
    scale = len(recorded) / rate / (recorded[-1].arrival_s or 1)

    async def arrive(one: scenario.Request, request: Request) -> None:
        await asyncio.sleep(one.arrival_s * scale)
        await send(system, [request], traces)

    await asyncio.gather(*map(arrive, recorded, requests_like(recorded, workloads)))
