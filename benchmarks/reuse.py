"""Scenarios whose prompts have been seen before, in part."""

import asyncio
import time

from measures import Figures, Trace, percentile, spread
from report import Result
from sending import counting, require_complete, send
from system import CACHED, MB_MOVED, System
from workloads import Workloads

_RAMP_S = 10
_ROUNDS = 2
_TURNS = 4


async def shared(system: System, workloads: Workloads, result: Result) -> None:
    """More and more clients send prompts with one prefix, until the latency limits are passed."""
    profile = workloads.profile
    prompt_tokens, shared_tokens, output_tokens = profile.shared
    prefix = workloads.request(shared_tokens, 1).prompt

    async def client(delay_s: float, rounds: int, tokens: int, traces: list[Trace]) -> None:
        await asyncio.sleep(delay_s)
        for _ in range(rounds):
            await send(system, [workloads.after(prefix, prompt_tokens - shared_tokens, tokens)], traces)

    await client(0, 3, 2, [])  # Both systems learn where the prompts part.
    result.figures["requests/s within the limits"] = 0
    for clients in profile.clients:
        traces: list[Trace] = []
        costs: Figures = {}
        async with counting(system, traces, costs, result):
            began_s = time.perf_counter()
            delays_s = [_RAMP_S * number / clients for number in range(clients)]
            await asyncio.gather(*(client(delay_s, _ROUNDS, output_tokens, traces) for delay_s in delays_s))
            rate = len(traces) / (time.perf_counter() - began_s)
        require_complete(traces)
        wait_s = percentile([trace.tokens_s[1] - trace.sent_s for trace in traces], 90) or 0
        gap_s = max(gap_s for trace in traces for gap_s in trace.gaps_s[1:])
        figures: Figures = {"requests/s": rate, "second token p90, s": wait_s, "worst gap after it, s": gap_s}
        figures |= _each(costs, len(traces))
        result.figures |= {f"{clients} clients: {name}": value for name, value in figures.items()}
        if wait_s > profile.limits_s[0] or gap_s > profile.limits_s[1]:
            return
        result.figures["requests/s within the limits"] = rate


async def conversation(system: System, workloads: Workloads, result: Result) -> None:
    """Each prompt is the last one, its answer and a new question."""
    first_tokens, answer_tokens, question_tokens = workloads.profile.conversation
    traces: list[Trace] = []
    costs: Figures = {}
    await send(system, [workloads.request(first_tokens, answer_tokens)], traces)
    room = workloads.profile.engine["max_model_len"] - first_tokens - answer_tokens
    async with counting(system, traces, costs, result):
        for _ in range(min(_TURNS - 1, room // (question_tokens + answer_tokens))):
            history = traces[-1].request.prompt + traces[-1].token_ids
            await send(system, [workloads.after(history, question_tokens, answer_tokens)], traces)
    require_complete(traces)
    first_ms, *later_ms = [(trace.tokens_s[0] - trace.sent_s) * 1e3 for trace in traces]
    result.figures["first turn: first token, ms"] = first_ms
    figures: Figures = {"first token, ms": spread(later_ms), "new tokens": question_tokens}
    if (cached := costs.pop(CACHED, None)) is not None:
        prompts = sum(len(trace.request.prompt) for trace in traces[1:])
        figures["tokens prefilled"] = (prompts - cached) / len(later_ms)
    figures |= _each(costs, len(later_ms))
    result.figures |= {f"later turns: {name}": value for name, value in figures.items()}


def _each(costs: Figures, requests: int) -> Figures:
    return {f"{name} a request": costs[name] / requests for name in (MB_MOVED, CACHED) if name in costs}
