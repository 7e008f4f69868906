"""Sends requests to a system, and counts what they cost it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from measures import Figures, Trace
from report import Result, describe
from system import CACHED, MB_MOVED, System
from workloads import Request

_SETTLE_S = 0.6
_COUNTERS_TIMEOUT_S = 5


async def send(system: System, requests: Sequence[Request], traces: list[Trace]) -> None:
    """Sends the requests at once, and adds their traces. A stream that fails leaves the others running."""

    async def stream(trace: Trace) -> None:
        try:
            await system.generate(trace)
        except Exception as error:
            trace.error = describe(error)
        else:
            if not trace.complete:
                trace.error = f"ended after {len(trace.tokens_s)} of {trace.request.output_tokens} tokens"

    new = [Trace(request) for request in requests]
    traces += new
    await asyncio.gather(*map(stream, new))


def require_complete(traces: Sequence[Trace]) -> None:
    if errors := [trace.error for trace in traces if trace.error]:
        raise RuntimeError(f"{len(errors)} of {len(traces)} requests failed, the first with: {errors[0]}")


def per_request(costs: Figures, requests: int) -> Figures:
    return {f"{name} a request": costs[name] / requests for name in (MB_MOVED, CACHED) if name in costs}


@asynccontextmanager
async def counting(
    system: System, traces: Sequence[Trace], into: Figures, result: Result
) -> AsyncIterator[None]:
    """Adds the system's costs during the block to `into`. Losing the counters does not lose the timings."""
    before = await _settled_counters(system, result)
    try:
        yield
    finally:
        after = await _settled_counters(system, result)
        if before is not None and after is not None:
            into.update(system.costs(after - before, traces))


async def _settled_counters(system: System, result: Result) -> Counter[str] | None:
    """Counters trail the streams, so this reads until two readings agree."""
    try:
        async with asyncio.timeout(_COUNTERS_TIMEOUT_S):
            previous = None
            while (current := await system.counters()) != previous:
                previous = current
                await asyncio.sleep(_SETTLE_S)
            return current
    except Exception as error:
        result.error = f"no counters: {describe(error)}"
        return None
