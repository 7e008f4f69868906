"""From vLLM's outputs to gRPC's responses."""

from collections.abc import Iterator
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput

from baton.v1 import inference_pb2 as pb
from engine.serving import Plan

# Unsent tokens gather while a client is slow. Each message stays well below gRPC's usual 4 MiB.
MAX_MESSAGE_ENTRIES = 20_000
_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class Answer:
    """A message holds whole steps, and a parser is fed step by step.

    So what a client has received follows from its token ids, and another router can go on from there.
    """

    def __init__(self, plan: Plan) -> None:
        self._prompt = plan.prompt["prompt_token_ids"]
        self._processors = [plan.new_processor and plan.new_processor() for _ in range(plan.sampling.n)]
        self._token_ids: list[list[int]] = [[] for _ in self._processors]
        self._has_begun = self.is_finished = False
        self.cached_tokens = 0

    def skip(self, token: int, text: str) -> None:
        """A step that the client had from another router."""
        self._token_ids[0].append(token)
        if processor := self._processors[0]:
            processor.step(text, [token], None, self._prompt)

    def resume(self, cached_tokens: int) -> None:
        self._has_begun, self.cached_tokens = True, cached_tokens

    def responses(self, outputs: list[RequestOutput]) -> Iterator[pb.GenerateResponse]:
        if not self._has_begun:
            self.resume(outputs[0].num_cached_tokens)
            yield from self._prompt_logprobs(outputs[0].prompt_logprobs or [])
        drafts: dict[int, pb.GenerateResponse] = {}
        entries = 0
        for output in outputs:
            if entries >= MAX_MESSAGE_ENTRIES:
                yield from drafts.values()
                drafts, entries = {}, 0
            (step,) = output.outputs
            if (draft := drafts.get(step.index)) is None:
                draft = drafts[step.index] = pb.GenerateResponse(index=step.index)
            entries += self._add(step, draft)
        responses = list(drafts.values())
        if outputs[-1].finished:
            self.is_finished = True
            responses[-1].usage.CopyFrom(self._usage())
        yield from responses

    def _add(self, step: CompletionOutput, draft: pb.GenerateResponse) -> int:
        """Returns how many entries that was."""
        token_ids, reason = step.token_ids, step.finish_reason
        if reason and reason not in _REASONS:
            raise RuntimeError("the engine could not finish the request")
        self._token_ids[step.index] += token_ids
        draft.token_ids.extend(token_ids)
        if processor := self._processors[step.index]:
            delta, reason = processor.step(step.text, token_ids, reason, self._prompt)
            if delta is not None:
                _add_delta(delta, draft)
        else:
            draft.text += step.text
        if reason:
            draft.finish_reason = _REASONS[reason]
            if isinstance(step.stop_reason, str):
                draft.stop_string = step.stop_reason
            elif step.stop_reason is not None:
                draft.stop_token_id = step.stop_reason
        if not step.logprobs:
            return 1
        draft.logprobs.extend(map(_logprobs, token_ids, step.logprobs))
        return sum(map(len, step.logprobs))

    def _prompt_logprobs(self, rows: list[Any]) -> Iterator[pb.GenerateResponse]:
        count = max(1, MAX_MESSAGE_ENTRIES // len(rows[-1])) if len(rows) > 1 else 1
        for start in range(1, len(rows), count):
            part = slice(start, start + count)
            yield pb.GenerateResponse(prompt_logprobs=map(_logprobs, self._prompt[part], rows[part]))

    def _usage(self) -> pb.Usage:
        usage = pb.Usage(prompt_tokens=len(self._prompt), cached_tokens=self.cached_tokens)
        for processor, token_ids in zip(self._processors, self._token_ids, strict=True):
            usage.completion_tokens += len(token_ids)
            if processor and processor.parser:
                usage.reasoning_tokens += processor.parser.count_reasoning_tokens(token_ids)
        return usage


def _add_delta(delta: Any, draft: pb.GenerateResponse) -> None:
    if delta.content:
        draft.text += delta.content
    if delta.reasoning:
        draft.reasoning += delta.reasoning
    for call in delta.tool_calls:
        function = call.function
        draft.tool_calls.add(index=call.index, id=call.id, name=function.name, arguments=function.arguments)


def _logprobs(token: int, row: dict[int, Any]) -> pb.TokenLogprobs:
    return pb.TokenLogprobs(logprob=row[token].logprob, top={i: entry.logprob for i, entry in row.items()})
