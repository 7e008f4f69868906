"""From gRPC's requests to vLLM's models of OpenAI's."""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from baton.v1 import inference_pb2 as pb
from engine.limits import parse_json

_ROLES = ("system", "developer", "user", "assistant", "tool")


def to_openai(request: pb.GenerateRequest) -> Any:
    _refuse_unknown(request, request.sampling, request.sampling.structured_outputs, request.chat)
    fields = {field.name: _plain(value) for field, value in request.sampling.ListFields()}
    fields.update(model=request.model, cache_salt=request.cache_salt or None)
    max_tokens, kind = fields.pop("max_tokens", None), request.WhichOneof("prompt")
    if kind == "chat":
        if "logprobs" in fields:
            fields.update(logprobs=True, top_logprobs=fields["logprobs"])
        return ChatCompletionRequest(**fields, **_chat(request.chat), max_completion_tokens=max_tokens)
    if kind is None:
        raise ValueError("the request has no prompt: set text, chat or token_ids")
    if not (prompt := request.text or list(request.token_ids.ids)):
        raise ValueError("the prompt is empty")
    # These two are set afterwards: protobuf has checked each id, and OpenAI's default would be 16 tokens.
    completion = CompletionRequest(**fields, prompt="?")
    completion.prompt, completion.max_tokens = prompt, max_tokens
    return completion


def _refuse_unknown(*messages: Message) -> None:
    for message in messages:
        if unknown := UnknownFieldSet(message):
            number = unknown[0].field_number
            raise ValueError(f"{message.DESCRIPTOR.name} has no field {number} in this version")


def _plain(value: Any) -> Any:
    match value:
        case bool() | int() | float() | str():
            return value
        case pb.StructuredOutputs():
            return {field.name: _plain(form) for field, form in value.ListFields()} or None
        case pb.Texts():
            return list(value.texts)
    return {str(key): value[key] for key in value} if hasattr(value, "keys") else list(value)


def _chat(chat: pb.Chat) -> dict[str, Any]:
    if not chat.messages:
        raise ValueError("a chat needs messages")
    fields: dict[str, Any] = {
        "messages": list(map(_message, chat.messages)),
        "tools": list(map(_tool, chat.tools)),
    }
    if chat.tool_choice.HasField("name"):
        fields["tool_choice"] = {"type": "function", "function": {"name": chat.tool_choice.name}}
    elif chat.tool_choice.mode:
        fields["tool_choice"] = _last_word(pb.ToolMode.Name(chat.tool_choice.mode))
    if chat.HasField("parallel_tool_calls"):
        fields["parallel_tool_calls"] = chat.parallel_tool_calls
    if chat.reasoning_effort:
        fields["reasoning_effort"] = _last_word(pb.ReasoningEffort.Name(chat.reasoning_effort))
    return fields


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    _refuse_unknown(message)
    if message.role not in _ROLES:
        raise ValueError(f"a message's role is one of {', '.join(_ROLES)}, not {message.role!r:.60}")
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    rest = {"reasoning": message.reasoning, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.content} | {key: one for key, one in rest.items() if one}


def _tool(tool: pb.Tool) -> dict[str, Any]:
    _refuse_unknown(tool)
    function = {field.name: value for field, value in tool.ListFields()}
    if tool.parameters:
        function["parameters"] = parse_json("parameters", tool.parameters)
    return {"type": "function", "function": function}


def _last_word(name: str) -> str:
    return name.rpartition("_")[2].lower()
