"""What cannot be served is refused by name, with a true status, before any worker or log hears of it."""

import json
import logging

import grpc
import pytest
from dsml import QUESTION
from scripted import trap

from baton import BatonError
from baton.v1.inference_pb2 import GenerateRequest, GenerateResponse

SECRET = "my-private-words"


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


def tool(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def assert_refused(doors, path, body, cause, status=400):
    doors.workers["prefill-0"].last_request = None
    reply = doors.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert cause in reply.json()["error"]["message"] and reply.headers["x-request-id"]
    assert doors.last_request is None


BOTH_DOORS = [
    ({"n": 129}, "at most 128"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
    ({"allowed_token_ids": list(range(1025))}, "allowed_token_ids"),
    ({"stop_token_ids": list(range(2, 130)), "min_tokens": 1}, "stop_token_ids"),
    ({"logit_bias": {200_000: 1}}, "logit_bias"),
    ({"structured_outputs": {"regex": "a" * (600 << 10)}}, "512 KiB"),
    ({"structured_outputs": {"json": {"description": "a" * (600 << 10)}}}, "512 KiB"),
    ({"structured_outputs": {"json": nested(70)}}, "64 levels"),
    ({"structured_outputs": {"json": "{"}}, "not JSON"),
    ({"structured_outputs": {"regex": "(a"}}, "regex"),
    ({"tools": tool({"description": "a" * (600 << 10)})}, "512 KiB"),
    ({"tools": tool(nested(70))}, "64 levels"),
    ({"tool_choice": "required"}, "tool_choice"),
]


@pytest.mark.parametrize(("options", "cause"), BOTH_DOORS, ids=range(len(BOTH_DOORS)))
def test_through_both_doors(doors, options, cause):
    assert_refused(doors, "/v1/chat/completions", {"messages": QUESTION, "stream": True, **options}, cause)
    with pytest.raises(BatonError, match=cause) as refusal:
        list(doors.client.generate(QUESTION, **options))
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "option",
    [
        {"use_beam_search": True},
        {"guided_json": {"type": "object"}},
        {"vllm_xargs": {"a": 1}},
        {"ec_transfer_params": {"a": 1}},
        {"best_of": 2},
        {"functions": [{"name": "f"}]},
        {"return_weight_versions": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_be_ignored(doors, option):
    assert_refused(doors, "/v1/chat/completions", {"messages": QUESTION, **option}, *option)
    assert_refused(doors, "/v1/completions", {"prompt": "Hi", **option}, *option)


def test_no_connection_goes_to_an_address_that_a_client_chose(doors):
    with trap() as url:
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        for path in ("/v1/chat/completions", "/tokenize"):
            assert_refused(doors, path, {"messages": image}, "image_url")
        parts = [{"type": "input_image", "image_url": url, "detail": "auto"}]
        assert_refused(doors, "/v1/responses", {"input": [{"role": "user", "content": parts}]}, "image_url")
        schema = {"type": "object", "properties": {"a": {"$ref": url}}}
        for options in (
            {"structured_outputs": {"json": schema}},
            {"structured_outputs": {"json": json.dumps(schema).replace("$", "\\u0024")}},
            {"tools": [{"type": "function", "function": tool(schema)[0]["function"] | {"strict": True}}]},
        ):
            assert_refused(doors, "/v1/chat/completions", {"messages": QUESTION, **options}, "$ref")
        peer = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": int(url[17:-1])}
        for path, prompt in (("completions", {"prompt": "Hi"}), ("responses", {"input": "Hi"})):
            assert_refused(doors, f"/v1/{path}", prompt | {"kv_transfer_params": peer}, "kv_transfer_params")


def test_bodies_paths_and_models(doors):
    headers = {"content-type": "application/json"}
    for content, status in (
        (b"[" * 100_000, 400),
        (b"\xff{", 400),
        (b" " * (65 << 20), 413),
        (iter([b" " * (1 << 20)] * 65), 413),
    ):
        reply = doors.http.post("/v1/completions", content=content, headers=headers)
        assert reply.status_code == reply.json()["error"]["code"] == status
    assert_refused(doors, "/v1/embeddings", {}, "Not Found", 404)
    assert_refused(doors, "/v1/completions", {"prompt": "Hi", "model": "other"}, "latest", 404)
    assert_refused(
        doors, "/v1/responses", {"input": "Hi", "stream": True, "logit_bias": {200_000: 1}}, "logit_bias"
    )
    with pytest.raises(BatonError, match="latest") as refusal:
        list(doors.client.generate("Hi", model="other"))
    assert refusal.value.code == grpc.StatusCode.NOT_FOUND


def test_numbers_that_an_engine_cannot_hold(doors):
    assert_refused(doors, "/v1/completions", {"prompt": "Hi", "thinking_token_budget": 2**70}, "64 bits")
    doors.say("Hi")
    list(doors.client.generate("Hi", seed=2**63 - 1, n=2))
    assert doors.last_request.sampling_params.seed == -(2**63)


def test_a_field_of_a_later_version(doors):
    request = GenerateRequest(text="Hi").SerializeToString() + b"\xf8\x03\x01"
    with grpc.insecure_channel(doors.grpc) as channel, pytest.raises(grpc.RpcError, match="no field 63"):
        list(
            channel.unary_stream("/baton.v1.InferenceService/Generate", None, GenerateResponse.FromString)(
                request
            )
        )


def test_a_failure_is_logged_without_the_prompt(doors, monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError(f"cannot parse {SECRET}")

    monkeypatch.setattr("engine.v4_parser.V4Parser.parse_delta", fail)
    for name in ("vllm", "uvicorn"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
        monkeypatch.setattr(logging.getLogger(name), "propagate", False)
    doors.say(SECRET)
    chat = [{"role": "user", "content": SECRET}]
    doors.http.post("/v1/chat/completions", json={"messages": chat, "model": SECRET})
    doors.http.post("/v1/chat/completions", json={"messages": chat, "stream": True})
    assert doors.http.post("/v1/chat/completions", json={"messages": chat}).status_code == 500
    with pytest.raises(BatonError) as failure:
        list(doors.client.generate(chat))
    assert failure.value.code == grpc.StatusCode.INTERNAL
    assert caplog.text.count("\nRuntimeError") == 3 and SECRET not in caplog.text
