"""Both front doors answer as one plain vLLM engine does, and name the cause of a refusal."""

import json
import subprocess

import grpc
import pytest
from differential import FUNCTION, NO_BLANKS
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from running import BATON, prompt

from baton import BatonError, collect
from baton.v1 import inference_pb2, inference_pb2_grpc

TEXT = "A baton passes from hand to hand, 手から手へ."


def complete(cluster, **body):
    return cluster.http.post("/v1/completions", json={"model": "tiny-v4", **body})


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert lines.pop() == "[DONE]"
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"seed": 1, "temperature": 1.3, "top_k": 50, "top_p": 0.9, "min_p": 0.01},
        {"seed": 2, "presence_penalty": 1.5, "repetition_penalty": 1.3},
        {"seed": 3, "stop": ["e", "zz"], "min_tokens": 4},
        {"seed": 4, "stop_token_ids": list(range(500, 600))},
    ],
)
def test_text_gives_the_plain_answer_through_grpc_and_http(cluster, plain, sampling):
    sampling = {"max_tokens": 24, **sampling}
    (expected,) = plain.outputs([TEXT], [sampling])
    choice = expected.outputs[0]

    responses = list(cluster.client.generate(TEXT, **sampling))
    assert [token for response in responses for token in response.token_ids] == list(choice.token_ids)
    assert "".join(response.text for response in responses) == choice.text
    reason = inference_pb2.FinishReason.Value(f"FINISH_REASON_{choice.finish_reason.upper()}")
    assert [response.finish_reason for response in responses] == [0] * (len(responses) - 1) + [reason]
    usage = responses[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        len(expected.prompt_token_ids),
        len(choice.token_ids),
    )

    whole = complete(cluster, prompt=TEXT, return_token_ids=True, **sampling).json()["choices"][0]
    assert (whole["text"], whole["token_ids"]) == (choice.text, list(choice.token_ids))
    assert whole["finish_reason"] == choice.finish_reason
    streamed = events(complete(cluster, prompt=TEXT, stream=True, **sampling))
    assert "".join(event["choices"][0]["text"] for event in streamed) == choice.text


def test_a_chat_gets_the_plain_answer_as_its_reasoning(cluster, plain):
    from vllm import SamplingParams

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
    (expected,) = plain.llm.chat(messages, SamplingParams(max_tokens=8, seed=1), use_tqdm=False)
    (choice,) = collect(cluster.client.generate(messages, max_tokens=8, seed=1))
    body = {"messages": messages, "max_tokens": 8, "seed": 1}
    message = cluster.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert choice.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert choice.reasoning == message["reasoning"] == expected.outputs[0].text.rstrip()


def test_a_forced_call_follows_the_reasoning_and_fits_its_schema(cluster):
    options = {
        "tools": [FUNCTION],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 300,
        "logit_bias": NO_BLANKS,
    }
    chat = [{"role": "user", "content": TEXT}]
    (choice,) = collect(
        cluster.client.generate(chat, thinking_token_budget=3, reasoning_effort="low", seed=1, **options)
    )
    (call,) = choice.tool_calls
    assert (call.name, json.loads(call.arguments).keys()) == ("weather", {"city", "sunny"})
    assert (choice.finish_reason, choice.usage.reasoning_tokens) == ("tool_calls", 3)


def test_the_end_of_sequence_token_ends_an_answer(cluster):
    for position, body in enumerate([{}, {"min_tokens": 1}, {"min_tokens": 2}]):
        reply = complete(
            cluster, prompt=prompt(9), logit_bias={"1": 100}, return_token_ids=True, **body
        ).json()
        assert reply["choices"][0]["token_ids"][position:] == [1]
        assert reply["choices"][0]["finish_reason"] == "stop"


def test_choices_and_logprobs(cluster, plain):
    tokens, sampling = prompt(70), {"max_tokens": 5, "seed": 11, "n": 3, "logprobs": 2, "prompt_logprobs": 1}
    (expected,) = plain.outputs([{"prompt_token_ids": tokens}], [sampling])
    reply = complete(cluster, prompt=tokens, return_token_ids=True, **sampling).json()
    for got, want in zip(reply["choices"], expected.outputs, strict=True):
        assert got["token_ids"] == list(want.token_ids)
        chosen = [row[token].logprob for token, row in zip(want.token_ids, want.logprobs, strict=True)]
        assert got["logprobs"]["token_logprobs"] == chosen
        assert (
            got["prompt_logprobs"][-1][str(tokens[-1])]["logprob"]
            == expected.prompt_logprobs[-1][tokens[-1]].logprob
        )
    assert reply["usage"]["completion_tokens"] == 15

    choices = collect(cluster.client.generate(tokens, **sampling))
    assert [choice.token_ids for choice in choices] == [choice["token_ids"] for choice in reply["choices"]]
    rows = zip(tokens[1:], expected.prompt_logprobs[1:], strict=True)
    assert [row.logprob for row in choices[0].prompt_logprobs] == [row[token].logprob for token, row in rows]


def test_a_grammar_continues_across_the_hand_off(cluster, plain):
    from vllm.sampling_params import StructuredOutputsParams

    regex, sampling = r"[a-c]{3}-[0-9]{4}!", {"max_tokens": 20, "seed": 5}
    (expected,) = plain.outputs(
        [TEXT], [{**sampling, "structured_outputs": StructuredOutputsParams(regex=regex)}]
    )
    reply = complete(cluster, prompt=TEXT, structured_outputs={"regex": regex}, **sampling).json()
    assert reply["choices"][0]["text"] == expected.outputs[0].text
    assert len(reply["choices"][0]["text"]) == 9


def test_unseeded_choices_differ(cluster):
    reply = complete(cluster, prompt=TEXT, n=2, max_tokens=12, temperature=2, ignore_eos=True).json()
    assert reply["choices"][0]["text"] != reply["choices"][1]["text"]


@pytest.mark.parametrize("max_tokens", [None, 100])
def test_an_answer_ends_with_the_context(cluster, max_tokens):
    last = list(cluster.client.generate(prompt(4090), max_tokens=max_tokens, ignore_eos=True))[-1]
    assert (last.usage.completion_tokens, last.finish_reason) == (6, inference_pb2.FINISH_REASON_LENGTH)


BAD = [
    (prompt(4096), {"max_tokens": 1}, "4096"),
    (prompt(5000), {}, "4096"),
    ([5, 1024], {}, "1024"),
    ([5, 2**32 - 1], {}, "vocabulary"),
    ("hi", {"max_tokens": 0}, "max_tokens"),
    ("hi", {"temperature": -1}, "temperature"),
    ("hi", {"top_p": 2}, "top_p"),
    ("hi", {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ("hi", {"stop_token_ids": [99999], "min_tokens": 1}, "stop_token_ids"),
    ("hi", {"stop": [""]}, "stop"),
]


@pytest.mark.parametrize(("given", "sampling", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_request_is_refused_with_its_cause_and_costs_no_step(cluster, given, sampling, cause):
    with cluster.counting() as counts:
        with pytest.raises(BatonError, match=cause) as refusal:
            list(cluster.client.generate(given, **sampling))
        reply = complete(cluster, prompt=given, stream=not isinstance(given, str), **sampling)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert counts["computed_tokens"] == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "no prompt"),
        ({"token_ids": {}}, "empty"),
        ({"chat": {}}, "messages"),
        ({"chat": {"messages": [{"role": "robot"}]}}, "role"),
        ({"text": "hi", "sampling": {"temperature": float("nan")}}, "temperature"),
        ({"text": "hi", "tenant": "x" * 129}, "128 bytes"),
    ],
)
def test_what_only_a_raw_stub_can_send(cluster, fields, cause):
    with grpc.insecure_channel(cluster.grpc) as channel, pytest.raises(grpc.RpcError) as refusal:
        list(
            inference_pb2_grpc.InferenceServiceStub(channel).Generate(inference_pb2.GenerateRequest(**fields))
        )
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT and cause in refusal.value.details()


def test_tenants_share_no_cache(cluster):
    tokens, moved = prompt(600, "tenants"), []
    for tenant in ("a", "b", "b"):
        with cluster.counting() as counts:
            list(cluster.client.generate(tokens, max_tokens=2, ignore_eos=True, tenant=tenant))
        moved.append((counts["transfer_bytes"], counts["computed_tokens/prefill"]))
    assert moved[0] == moved[1] and moved[2][0] < moved[1][0]


def test_health_reflection_and_models(cluster):
    with grpc.insecure_channel(cluster.grpc) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert health.status == health.SERVING
    assert {"baton.v1.InferenceService", "baton.v1.AdminService"} <= set(services)
    assert cluster.http.get("/health").status_code == 200
    assert [model["id"] for model in cluster.http.get("/v1/models").json()["data"]] == ["tiny-v4"]
    assert complete(cluster, prompt="hi", model="other").status_code == 404


def test_the_command_line_generates_and_reports(cluster, plain):
    def baton(*arguments):
        return subprocess.run(
            [BATON, *arguments, "--address", cluster.grpc], check=True, capture_output=True
        ).stdout

    (expected,) = plain.outputs([TEXT], [{"max_tokens": 6, "seed": 3}])
    printed = baton("generate", TEXT, "--raw", "--max-tokens", "6", "--seed", "3").decode()
    assert printed.rstrip("\n") == expected.outputs[0].text.rstrip("\n")
    cluster.wait_until_idle()
    workers = json.loads(baton("status", "--json"))["workers"]
    assert [(w["id"], w["state"], w["used_blocks"]) for w in workers] == [
        ("prefill-0", "ready", 0),
        ("decode-0", "ready", 0),
    ]
