"""Scenarios whose prompts have been seen before, in part."""

import asyncio
from functools import partial

from ladder import climb
from measures import Figures, Trace, spread
from report import Result
from sending import counting, per_request, require_complete, send
from system import CACHED, System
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

    async def crowd(clients: int, traces: list[Trace]) -> None:
        delays_s = [_RAMP_S * number / clients for number in range(clients)]
        await asyncio.gather(*(client(delay_s, _ROUNDS, output_tokens, traces) for delay_s in delays_s))

    await client(0, 3, 2, [])  # Both systems learn where the prompts part.
    await climb(
        system, {f"{clients} clients": partial(crowd, clients) for clients in profile.clients}, result
    )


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
    figures |= per_request(costs, len(later_ms))
    result.figures |= {f"later turns: {name}": value for name, value in figures.items()}
