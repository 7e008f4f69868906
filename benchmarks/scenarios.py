"""The scenarios. Each drives one system and writes into a `Result`, which keeps what it has if cut short."""

import time
from collections.abc import Awaitable, Callable, Sequence

import replay
from failover import drain, kill, shrink
from measures import Figures, Trace, full_batch_step_ms, latency_figures, load_figures, spread
from report import Result
from reuse import conversation, shared
from sending import counting, require_complete, send
from system import MB_MOVED, System
from workloads import Request, Workloads

Scenario = Callable[[System, Workloads, Result], Awaitable[None]]

# What is left to compute after a checkpoint or a cached prefix.
_SHORT_PROMPTS = (10, 40, 125, 250, 500)
# A longer prompt only repeats the same steps.
_LONGEST_WARM_UP = 128_000
_PREFILL_PROMPTS = 8
# How many tokens the streams of a batch have to go to their first checkpoint: the least and the most.
_CHECKPOINTS = {"no checkpoint": (248, 248), "out of step": (16, 232), "all at once": (128, 128)}


async def warm_up(system: System, workloads: Workloads, result: Result) -> None:
    """Runs every prompt length and batch size once, since a kernel that compiles under load freezes it."""
    profile = workloads.profile
    lengths = sorted({*_SHORT_PROMPTS, *profile.latency_prompts, profile.overload[1], profile.mixed[0]})
    traces: list[Trace] = []
    for length in lengths:
        await send(system, [workloads.request(min(length, _LONGEST_WARM_UP), 4)], traces)
    packed = [workloads.request(length, 4) for length in (profile.overload[1], profile.mixed[0]) * 2]
    await send(system, [*packed, *workloads.batch_sweep()], traces)
    await system.warm_up_extras(workloads)
    require_complete(traces)


async def latency(system: System, workloads: Workloads, result: Result) -> None:
    profile = workloads.profile
    for length in profile.latency_prompts:
        traces: list[Trace] = []
        costs: Figures = {}
        async with counting(system, traces, costs, result):
            for _ in range(profile.repeats):
                await send(system, [workloads.request(length, profile.latency_output)], traces)
        figures = latency_figures(traces)
        if isinstance(moved := costs.get(MB_MOVED), float):
            figures[f"{MB_MOVED} a request"] = moved / len(traces)
        result.figures |= {f"{length:,} tokens: {name}": value for name, value in figures.items()}
        require_complete(traces)


async def prefill(system: System, workloads: Workloads, result: Result) -> None:
    rates, length = [], workloads.profile.overload[1]
    for _ in range(workloads.profile.repeats):
        traces: list[Trace] = []
        await send(system, [workloads.request(length, 2) for _ in range(_PREFILL_PROMPTS)], traces)
        require_complete(traces)
        rates.append(len(traces) * length / (max(t.tokens_s[0] for t in traces) - traces[0].sent_s))
    result.figures["prompt tokens/s"] = spread(rates)


async def steps(system: System, workloads: Workloads, result: Result) -> None:
    for batch in workloads.profile.batches:
        steps_ms = [await _step_ms(system, workloads.batch(batch)) for _ in range(workloads.profile.repeats)]
        result.figures[f"batch {batch}: decode step, ms"] = spread(list(filter(None, steps_ms)))


async def checkpoints(system: System, workloads: Workloads, result: Result) -> None:
    """Answers that end before their first checkpoint, in turn with equally long ones that pass it."""
    steps_ms: dict[str, list[float]] = {name: [] for name in _CHECKPOINTS}
    for _ in range(workloads.profile.repeats):
        for name, distances in _CHECKPOINTS.items():
            steps_ms[name] += filter(
                None, [await _step_ms(system, workloads.before_a_checkpoint(*distances))]
            )
    result.figures |= {f"{name}: decode step, ms": spread(taken) for name, taken in steps_ms.items()}


async def overload(system: System, workloads: Workloads, result: Result) -> None:
    await _load(system, workloads.overload(), result)


async def mixed(system: System, workloads: Workloads, result: Result) -> None:
    await _load(system, workloads.mixed(), result)


SCENARIOS: dict[str, Scenario] = {
    "latency": latency,
    "prefill": prefill,
    "steps": steps,
    "checkpoints": checkpoints,
    "overload": overload,
    "mixed": mixed,
    "shared": shared,
    "conversation": conversation,
    "traces": replay.traces,
    "drain": drain,
    "kill": kill,
    "shrink": shrink,
}


async def _step_ms(system: System, requests: Sequence[Request]) -> float | None:
    traces: list[Trace] = []
    await send(system, requests, traces)
    require_complete(traces)
    return full_batch_step_ms(traces)


async def _load(system: System, requests: Sequence[Request], result: Result) -> None:
    traces: list[Trace] = []
    async with counting(system, traces, result.figures, result):
        try:
            await send(system, requests, traces)
        finally:
            if traces:
                result.figures |= load_figures(traces, time.perf_counter())
    require_complete(traces)
