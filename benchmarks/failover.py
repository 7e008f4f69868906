"""Long streams lose their decoder, to a drain or to a kill."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from itertools import pairwise

from measures import Figures, Trace
from profiles import BLOCK_TOKENS
from report import Result
from sending import counting
from system import CACHED, System
from system_baton import Baton
from workloads import Request, Workloads

_POLL_S = 0.005
# Enough for any stream to have passed a checkpoint.
_TOKENS_BEFORE = BLOCK_TOKENS + 16
_TOKENS_AFTER = 8


class _Streams:
    def __init__(self, system: System, requests: list[Request]) -> None:
        self.traces = [Trace(request) for request in requests]
        self._tasks = [asyncio.create_task(system.generate(trace)) for trace in self.traces]

    async def until_each(self, condition: Callable[[Trace], bool]) -> None:
        while not all(map(condition, self.traces)):
            for task in filter(asyncio.Task.done, self._tasks):
                raise task.exception() or RuntimeError("a stream ended too soon")
            await asyncio.sleep(_POLL_S)

    async def flow_after(self, time_s: float) -> float:
        """Returns when the last of them had its first token after that time."""
        await self.until_each(
            lambda trace: sum(at_s > time_s for at_s in trace.tokens_s[-_TOKENS_AFTER:]) == _TOKENS_AFTER
        )
        return max(next(at_s for at_s in trace.tokens_s if at_s > time_s) for trace in self.traces)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)


async def drain(system: System, workloads: Workloads, result: Result) -> None:
    await _lose_decoder(system, workloads, result, kill=False)


async def kill(system: System, workloads: Workloads, result: Result) -> None:
    await _lose_decoder(system, workloads, result, kill=True)


async def shrink(system: System, workloads: Workloads, result: Result) -> None:
    """Lets the scenarios that follow compare one decoder with one."""
    if isinstance(system, Baton):
        await system.keep_one_decoder()


async def _lose_decoder(system: System, workloads: Workloads, result: Result, kill: bool) -> None:
    if isinstance(system, Baton):
        await _move(system, workloads, result, kill)
    else:
        await _send_again(system, workloads, result)


async def _move(baton: Baton, workloads: Workloads, result: Result, kill: bool) -> None:
    async with baton.one_decoder() as decoder:
        streams = _Streams(baton, workloads.failover())
        await streams.until_each(lambda trace: bool(trace.tokens_s))
    try:
        await streams.until_each(lambda trace: len(trace.tokens_s) > _TOKENS_BEFORE)
        async with counting(baton, streams.traces, result.figures, result):
            cut_s = time.perf_counter()
            await baton.take_out(decoder, kill=kill)
            flowing_s = await streams.flow_after(time.perf_counter())
            times = [trace.tokens_s for trace in streams.traces]
            result.figures |= _figures("cold P", times, cut_s, flowing_s)
    finally:
        await streams.close()


async def _send_again(system: System, workloads: Workloads, result: Result) -> None:
    """What a proxy can do. It learns of the loss at once, and has an empty decoder at hand."""
    streams = _Streams(system, requests := workloads.failover())
    try:
        await streams.until_each(lambda trace: len(trace.tokens_s) > _TOKENS_BEFORE)
        for label, cold in (("warm P", False), ("cold P", True)):
            costs: Figures = {}
            async with counting(system, (), costs, result):
                cut_s, old = time.perf_counter(), streams.traces
                await streams.close()
                streams = _Streams(system, [_continued(request, cold) for request in requests])
                flowing_s = await streams.flow_after(cut_s)
                times = [a.tokens_s + b.tokens_s for a, b in zip(old, streams.traces, strict=True)]
                result.figures |= _figures(label, times, cut_s, flowing_s)
            result.figures[f"{label}: {CACHED}"] = costs.get(CACHED)
    finally:
        await streams.close()


def _continued(request: Request, cold: bool) -> Request:
    """Any ids stand in for the shortest answer so far. Another first token hides the prompt from P's cache.

    The real answers would leave too little of the context, since each round takes thousands of steps.
    """
    first, *rest = request.prompt
    left = request.max_tokens - _TOKENS_BEFORE
    prompt = [first - cold, *rest, *[first] * _TOKENS_BEFORE]
    return dataclasses.replace(request, prompt=prompt, output_tokens=left, max_tokens=left)


def _figures(label: str, times: list[list[float]], cut_s: float, flowing_s: float) -> Figures:
    pause_s = max(later - earlier for stream in times for earlier, later in pairwise(stream) if later > cut_s)
    return {f"{label}: all moved, s": flowing_s - cut_s, f"{label}: longest pause, s": pause_s}
