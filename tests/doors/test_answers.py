"""What V4 says arrives alike through every door."""

import json

import grpc
import pytest
from dsml import CALLS, QUESTION, REASONING, TEXT, TOOLS, TWO_CALLS

from baton import collect
from baton.requests import make_request
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub

EXPECTED = (REASONING, f"{TEXT}\n\n", CALLS)


def called(functions):
    return [(function.name, json.loads(function.arguments)) for function in functions]


def call_generate(doors, request):
    with grpc.insecure_channel(doors.grpc) as channel:
        return list(InferenceServiceStub(channel).Generate(request))


@pytest.mark.parametrize("stop", [None, "a stop string that holds the text back"])
def test_reasoning_and_calls_through_the_openai_client_and_grpc(doors, stop):
    token_ids = doors.say(TWO_CALLS)
    request = {"model": "latest", "messages": QUESTION, "tools": TOOLS, "stop": stop}
    whole = doors.openai.chat.completions.create(**request)
    with doors.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    thought = len(doors.tokenizer.encode(REASONING))
    for reply in (whole, streamed):
        message = reply.choices[0].message
        assert (
            message.reasoning,
            message.content,
            called(c.function for c in message.tool_calls),
        ) == EXPECTED
        assert reply.choices[0].finish_reason == "tool_calls"
        assert reply.usage.completion_tokens_details.reasoning_tokens == thought

    (choice,) = collect(doors.client.generate(QUESTION, tools=TOOLS, stop=stop))
    assert (choice.reasoning, choice.text, called(choice.tool_calls)) == EXPECTED
    assert (choice.finish_reason, choice.token_ids) == ("tool_calls", token_ids)
    assert (choice.usage.prompt_tokens, choice.usage.reasoning_tokens) == (whole.usage.prompt_tokens, thought)
    assert choice.usage.cached_tokens == whole.usage.prompt_tokens_details.cached_tokens > 0


def test_the_responses_and_messages_endpoints(doors):
    doors.say(TWO_CALLS)
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    request = {"model": "v4", "input": "Hi", "tools": tools}
    *_, last = doors.openai.responses.create(**request, stream=True)
    for reply in (doors.openai.responses.create(**request), last.response):
        reasoning, _, *calls = reply.output
        assert (reasoning.content[0].text, reply.output_text, called(calls)) == EXPECTED

    tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools]
    body = {"model": "v4", "messages": QUESTION, "tools": tools, "max_tokens": 500}
    thinking, text, *calls = doors.http.post("/v1/messages", json=body).json()["content"]
    assert (thinking["thinking"], text["text"], [(call["name"], call["input"]) for call in calls]) == EXPECTED


@pytest.mark.parametrize("effort", [None, "none", "low", "high", "max"])
def test_a_turn_with_calls_goes_back_in_v4s_encoding(doors, effort):
    from vllm.tokenizers.deepseek_v4_encoding import encode_messages

    doors.say(TWO_CALLS)
    (choice,) = collect(doors.client.generate(QUESTION, tools=TOOLS))
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in choice.tool_calls]
    chat = [*QUESTION, choice.message, *results]
    doors.say("Wet.")
    (answer,) = collect(doors.client.generate(chat, tools=TOOLS, reasoning_effort=effort))
    assert (answer.reasoning, answer.text) == (("", "Wet.") if effort == "none" else ("Wet.", ""))

    sent = doors.last_request.prompt_token_ids.tolist()
    assert doors.client.tokenize(chat, tools=TOOLS, reasoning_effort=effort) == sent
    calls = [{"id": call.pop("id"), "type": "function", "function": call} for call in chat[1]["tool_calls"]]
    chat[1]["tool_calls"] = calls
    doors.openai.chat.completions.create(model="v4", messages=chat, tools=TOOLS, reasoning_effort=effort)
    assert doors.last_request.prompt_token_ids.tolist() == sent
    tools = [
        {"type": "function", "function": {"name": "", "description": None} | one["function"]} for one in TOOLS
    ]
    mode = ("chat", None) if effort == "none" else ("thinking", effort or "high")
    expected = encode_messages([{"role": "system", "tools": tools}, *chat], mode[0], reasoning_effort=mode[1])
    assert doors.tokenizer.decode(sent) == expected


def test_choices_are_told_apart_and_the_prompt_counts_once(doors):
    token_ids = doors.say(TWO_CALLS)
    responses = list(doors.client.generate(QUESTION, tools=TOOLS, n=3))
    choices = collect(responses)
    assert [(one.reasoning, one.text, called(one.tool_calls)) for one in choices] == [EXPECTED] * 3
    assert [response.HasField("usage") for response in responses].index(True) == len(responses) - 1
    assert choices[0].usage.prompt_tokens == len(doors.last_request.prompt_token_ids)
    assert choices[0].usage.completion_tokens == 3 * len(token_ids)
    assert not any(response.resume_token for response in responses)
    request = make_request(QUESTION, {"n": 3})
    request.resume.token = b"any"
    with pytest.raises(grpc.RpcError, match="n above 1 cannot be resumed"):
        call_generate(doors, request)


@pytest.mark.parametrize("stop", [pytest.param(None, marks=pytest.mark.slow), "never"])
def test_an_answer_resumes_from_any_message(doors, stop):
    doors.say(TWO_CALLS, step_s=0.004)
    request = make_request(QUESTION, {"tools": TOOLS, "stop": stop})
    responses = call_generate(doors, request)
    (whole,) = collect(responses)
    doors.say(TWO_CALLS)
    for cut in range(1, len(responses), 3):
        had = responses[:cut]
        request.resume.CopyFrom(pb.Resume(token=had[0].resume_token, token_ids=collect(had)[0].token_ids))
        (choice,) = collect(had + call_generate(doors, request))
        assert (choice.reasoning, choice.text, called(choice.tool_calls)) == EXPECTED
        assert (choice.token_ids, choice.usage) == (whole.token_ids, whole.usage)
        assert all(call.id for call in choice.tool_calls)


def test_a_stream_that_waits_is_kept_alive(doors, monkeypatch):
    monkeypatch.setattr("router.http_exchange.KEEP_ALIVE_S", 0.02)
    doors.say("Slow", step_s=0.3)
    reply = doors.http.post("/v1/completions", json={"prompt": "Hi", "stream": True})
    assert ": keep-alive\n\n" in reply.text and reply.text.endswith("data: [DONE]\n\n")
    chunks = doors.openai.completions.create(model="v4", prompt="Hi", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Slow"


def test_names_ids_health_and_tokens(doors):
    doors.say("Hi")
    assert [model.id for model in doors.openai.models.list()] == ["v4", "latest"]
    assert doors.client.list_models() == pb.ListModelsResponse(names=["v4", "latest"], max_model_len=1 << 20)
    reply = doors.http.post("/v1/completions", json={"prompt": "Hi"}, headers={"x-request-id": "mine"})
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("mine", "cmpl-mine")
    tokens = doors.http.post("/tokenize", json={"prompt": "Hi 杭州"}).json()["tokens"]
    assert tokens == doors.client.tokenize("Hi 杭州")
    assert doors.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "Hi 杭州"

    def statuses():
        return [doors.http.get(f"/health{path}").status_code for path in ("/live", "/ready", "")]

    assert statuses() == [200, 200, 200]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(doors.cluster, "closed_because", "the cluster is stopping")
        assert statuses() == [200, 503, 503]


def test_other_streams_go_on_while_a_prompt_is_tokenized(doors, monkeypatch):
    import threading

    from engine import v4_renderer

    begun, release, cut = threading.Event(), threading.Event(), v4_renderer._pieces

    def held(text):
        if len(text) > 100_000:
            begun.set()
            release.wait()
        return cut(text)

    monkeypatch.setattr(v4_renderer, "_pieces", held)
    doors.say("Hi")
    answers, chat = [], [{"role": "user", "content": " word" * 30_000}]
    huge = threading.Thread(target=lambda: answers.extend(collect(doors.client.generate(chat))))
    huge.start()
    try:
        assert begun.wait(30)
        assert collect(doors.client.generate("Meanwhile", timeout=30))[0].text == "Hi"
    finally:
        release.set()
        huge.join()
    assert answers[0].usage.prompt_tokens > 30_000


@pytest.mark.parametrize("max_tokens", [1, 50])
def test_a_stream_whose_token_cannot_be_delivered_counts_as_failed(doors, monkeypatch, max_tokens):
    def broken(*args, **kwargs):
        raise RuntimeError("no text for this token")

    monkeypatch.setattr(doors.cluster.frontend.output_processor, "process_outputs", broken)
    doors.say("One two three")
    totals = doors.cluster.figures.totals
    failed, finished = totals["requests/failed"], totals["requests/finished"]
    with pytest.raises(grpc.RpcError):
        call_generate(doors, make_request("Count", {"max_tokens": max_tokens}))
    assert (totals["requests/failed"], totals["requests/finished"]) == (failed + 1, finished)
