"""From the Python client's arguments, which have the shapes of OpenAI's API, to gRPC's request."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from baton.v1 import inference_pb2 as pb

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """Fields of `GenerateRequest`, `Chat` and `Sampling`. None is the same as leaving one out."""

    priority: int | None
    tenant: str | None
    model: str | None
    cache_salt: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: Literal["none", "low", "high", "max"] | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    n: int | None
    prompt_logprobs: int | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: str | Sequence[str] | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    thinking_token_budget: int | None
    truncate_prompt_tokens: int | None
    structured_outputs: Mapping[str, Any] | None


def make_request(prompt: Prompt, options: Mapping[str, Any]) -> pb.GenerateRequest:
    request = _prompted(prompt)
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise ValueError(f"unknown option {name!r}; the options are {', '.join(Options.__annotations__)}")
        if value is None:
            continue
        if name in pb.Chat.DESCRIPTOR.fields_by_name and not request.HasField("chat"):
            raise ValueError(f"{name} needs a prompt of chat messages")
        try:
            fields: dict[str, Any] = {name: _field(name, value)}
            if name in pb.Chat.DESCRIPTOR.fields_by_name:
                fields = {"chat": fields}
            elif name in pb.Sampling.DESCRIPTOR.fields_by_name:
                fields = {"sampling": fields}
            request.MergeFrom(pb.GenerateRequest(**fields))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot be {value!r:.200}: {error}") from None
    return request


def make_tokenize_request(prompt: Prompt, options: Mapping[str, Any]) -> pb.TokenizeRequest:
    fields = {field.name: value for field, value in make_request(prompt, options).ListFields()}
    if not set(fields) <= set(pb.TokenizeRequest.DESCRIPTOR.fields_by_name):
        raise ValueError("tokenize takes text or chat messages, and only `model` and a chat's options")
    return pb.TokenizeRequest(**fields)


def _field(name: str, value: Any) -> Any:
    match name, value:
        case "stop" | "bad_words", str():  # Protobuf would read it as a list of its characters.
            return [value]
        case "logit_bias", _:
            return {int(token): bias for token, bias in value.items()}
        case "tools", _:
            return list(map(_tool, value))
        case "tool_choice", {"function": {"name": tool}}:
            return {"name": tool}
        case "tool_choice", _:
            return {"mode": _member(pb.ToolMode, value)}
        case "reasoning_effort", _:
            return _member(pb.ReasoningEffort, value)
        case "structured_outputs", _ if len(value) != 1:
            raise ValueError("it has exactly one key")
        case "structured_outputs", {"json": schema}:
            return {"json": _json_text(schema)}
        case "structured_outputs", {"choice": [*texts]}:
            return {"choice": {"texts": texts}}
    return value


def _member(enum: Any, word: Any) -> int:
    numbers = {name.rpartition("_")[2].lower(): number for name, number in enum.items() if number}
    if word not in numbers:
        raise ValueError(f"it is one of {', '.join(numbers)}")
    return numbers[word]


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tool(tool: Mapping[str, Any]) -> pb.Tool:
    fields = dict(tool.get("function", tool))
    if fields.get("parameters") is not None:
        fields["parameters"] = _json_text(fields["parameters"])
    return pb.Tool(**fields)


def _prompted(prompt: Prompt) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__getitem__"):
        raise ValueError(
            f"a prompt is a str, a list of token ids or a list of messages, not {type(prompt).__name__}"
        )
    if len(prompt) and isinstance(prompt[0], Mapping):
        return pb.GenerateRequest(chat=pb.Chat(messages=map(_message, prompt)))
    return pb.GenerateRequest(token_ids=_token_ids(prompt))


def _message(message: Any) -> pb.ChatMessage:
    try:
        fields = {**message, "tool_calls": [_call(call) for call in message.get("tool_calls") or ()]}
        if "role" not in fields or not ("content" in fields or fields["tool_calls"]):
            raise ValueError("it needs 'role' and 'content'")
        return pb.ChatMessage(**fields)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"a message cannot be {message!r:.200}: {error}") from None


def _call(call: Mapping[str, Any]) -> pb.ToolCall:
    function = call.get("function", call)
    arguments = _json_text(function.get("arguments", {}))
    return pb.ToolCall(id=call.get("id", ""), name=function.get("name"), arguments=arguments)


def _token_ids(ids: Sequence[Any]) -> pb.TokenIds:
    try:
        return pb.TokenIds(ids=ids)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a token id is an integer from 0 to {2**32 - 1}: {error}") from None
