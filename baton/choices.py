"""Puts a stream's messages together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from baton.v1 import inference_pb2 as pb


@dataclass
class Choice:
    """One whole choice of an answer. `usage` and `prompt_logprobs` are of the whole request."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[pb.ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    finish_reason: str = ""
    usage: pb.Usage = field(default_factory=pb.Usage)
    prompt_logprobs: list[pb.TokenLogprobs] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the chat."""
        calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in self.tool_calls]
        return {"role": "assistant", "content": self.text, "reasoning": self.reasoning, "tool_calls": calls}


def collect(responses: Iterable[pb.GenerateResponse]) -> list[Choice]:
    """The choices, by index."""
    by_index: dict[int, list[pb.GenerateResponse]] = {}
    usage, prompt_logprobs = pb.Usage(), list[pb.TokenLogprobs]()
    for response in responses:
        by_index.setdefault(response.index, []).append(response)
        usage = response.usage
        prompt_logprobs += response.prompt_logprobs
    return [
        Choice(
            "".join(part.text for part in parts),
            "".join(part.reasoning for part in parts),
            _calls([piece for part in parts for piece in part.tool_calls]),
            [token for part in parts for token in part.token_ids],
            [row for part in parts for row in part.logprobs],
            pb.FinishReason.Name(parts[-1].finish_reason).removeprefix("FINISH_REASON_").lower(),
            usage,
            prompt_logprobs,
        )
        for _, parts in sorted(by_index.items())
    ]


def _calls(pieces: list[pb.ToolCallDelta]) -> list[pb.ToolCall]:
    by_index: dict[int, list[pb.ToolCallDelta]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        pb.ToolCall(id=call[0].id, name=call[0].name, arguments="".join(piece.arguments for piece in call))
        for call in by_index.values()
    ]
