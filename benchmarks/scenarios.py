"""The scenarios. Each drives one system and writes into a `Result`, which keeps what it has if cut short."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

from failover import drain, kill
from measures import Figures, Trace, full_batch_step_ms, latency_figures, load_figures
from report import Result, describe
from system import MB_MOVED, System
from workloads import Request, Workloads

Scenario = Callable[[System, Workloads, Result], Awaitable[None]]

_SETTLE_S = 0.6
_COUNTERS_TIMEOUT_S = 5


async def warm_up(system: System, workloads: Workloads, result: Result) -> None:
    """Runs every prompt length and batch size once, since a kernel that compiles under load freezes it."""
    profile = workloads.profile
    lengths = sorted({*profile.latency_prompts, profile.overload[1], profile.mixed[0]})
    traces: list[Trace] = []
    for length in lengths:
        await _send(system, [workloads.request(length, 4)], traces)
    packed = [workloads.request(length, 4) for length in (profile.overload[1], profile.mixed[0]) * 2]
    await _send(system, [*packed, *workloads.batch_sweep()], traces)
    await system.warm_up_extras(workloads)
    _require_complete(traces)


async def latency(system: System, workloads: Workloads, result: Result) -> None:
    profile = workloads.profile
    for length in profile.latency_prompts:
        traces: list[Trace] = []
        costs: Figures = {}
        async with _counting(system, traces, costs, result):
            for _ in range(profile.repeats):
                await _send(system, [workloads.request(length, profile.latency_output)], traces)
        figures = latency_figures(traces)
        if isinstance(moved := costs.get(MB_MOVED), float):
            figures[f"{MB_MOVED} a request"] = moved / len(traces)
        result.figures |= {f"{length:,} tokens: {name}": value for name, value in figures.items()}
        _require_complete(traces)


async def steps(system: System, workloads: Workloads, result: Result) -> None:
    for batch in workloads.profile.batches:
        traces: list[Trace] = []
        await _send(system, workloads.batch(batch), traces)
        _require_complete(traces)
        result.figures[f"batch {batch}: decode step, ms"] = full_batch_step_ms(traces)


async def overload(system: System, workloads: Workloads, result: Result) -> None:
    await _load(system, workloads.overload(), result)


async def mixed(system: System, workloads: Workloads, result: Result) -> None:
    await _load(system, workloads.mixed(), result)


SCENARIOS: dict[str, Scenario] = {
    "latency": latency,
    "steps": steps,
    "overload": overload,
    "mixed": mixed,
    "drain": drain,
    "kill": kill,
}


async def _load(system: System, requests: Sequence[Request], result: Result) -> None:
    traces: list[Trace] = []
    async with _counting(system, traces, result.figures, result):
        try:
            await _send(system, requests, traces)
        finally:
            if traces:
                result.figures |= load_figures(traces, time.perf_counter())
    _require_complete(traces)


async def _send(system: System, requests: Sequence[Request], traces: list[Trace]) -> None:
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


def _require_complete(traces: Sequence[Trace]) -> None:
    if errors := [trace.error for trace in traces if trace.error]:
        raise RuntimeError(f"{len(errors)} of {len(traces)} requests failed, the first with: {errors[0]}")


@asynccontextmanager
async def _counting(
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
