import asyncio
import re

import grpc
import numpy as np
import pytest
from typer.testing import CliRunner

from baton import AsyncClient, BatonError, Client
from baton.requests import Options
from baton.v1.inference_pb2 import Chat, Resume, Sampling
from deploy.cli import app
from tests.baton.stub_router import StubRouter


@pytest.fixture
def router():
    with StubRouter() as router:
        yield router


@pytest.fixture
def client(router):
    with Client(router.address) as client:
        yield client


def test_sends_each_kind_of_prompt(router, client):
    for prompt in ("hi", [1, 2], np.array([3]), [{"role": "user", "content": "hi"}]):
        assert "".join(response.text for response in client.generate(prompt)) == "Hello"
    kinds = [request.WhichOneof("prompt") for request in router.requests]
    assert kinds == ["text", "token_ids", "token_ids", "chat"]


def test_sends_zeros_and_leaves_out_none(router, client):
    list(client.generate("hi", temperature=0, seed=None, stop="END"))
    assert router.requests[0].sampling == Sampling(temperature=0, stop=["END"])


def test_the_typed_options_match_the_proto():
    fields = {*Sampling.DESCRIPTOR.fields_by_name, *Chat.DESCRIPTOR.fields_by_name} - {"messages"}
    assert set(Options.__annotations__) == {"priority", "tenant", "model", "cache_salt", *fields}


def test_a_million_token_ids_go_both_ways(client):
    ids = [2**31] * 1_000_000
    assert list(next(client.generate(ids)).token_ids) == ids


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ([1, -1], {}, "a token id is an integer from 0"),
        (["a"], {}, "a token id is an integer from 0"),
        (b"hi", {}, "not bytes"),
        (None, {}, "not NoneType"),
        ({1, 2}, {}, "not set"),
        ([{"role": "user"}], {}, "'role' and 'content'"),
        ("hi", {"max_token": 1}, "unknown option 'max_token'"),
        ("hi", {"tools": []}, "tools needs a prompt of chat messages"),
        ([{"role": "user", "content": "hi"}], {"reasoning_effort": "hard"}, "one of none, low, high, max"),
        ([{"role": "user", "content": "hi"}], {"tools": ["f"]}, "tools cannot be ['f']"),
        ("hi", {"structured_outputs": {"regex": "a", "json": {}}}, "exactly one key"),
        ("hi", {"max_tokens": -1}, "max_tokens cannot be -1"),
        ("hi", {"temperature": "hot"}, "temperature cannot be 'hot'"),
    ],
)
def test_a_bad_argument_raises_before_the_stream_is_read(client, prompt, options, expected):
    with pytest.raises(ValueError, match=re.escape(expected)):
        client.generate(prompt, **options)


def test_a_refusal_keeps_its_code_and_message(client):
    with pytest.raises(BatonError, match=r"^the prompt is too long$") as caught:
        list(client.generate("refuse"))
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_the_timeout_covers_the_whole_stream(client):
    with pytest.raises(BatonError) as caught:
        list(client.generate("hang", timeout=0.2))
    assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def test_leaving_the_loop_cancels(router, client):
    for _ in client.generate("hang"):
        break
    assert router.call_ended.wait(5)


def test_an_answer_that_is_cut_off_goes_on_through_the_next_router(router):
    with StubRouter() as other, Client([router.address, other.address]) as client:
        assert "".join(response.text for response in client.generate("cut", seed=3)) == "手!Hello"
        (resumed,) = other.requests
        assert resumed.resume == Resume(token=b"second", token_ids=[7, 8, 9])
        resumed.ClearField("resume")
        assert [resumed] == router.requests


def test_an_answer_that_the_cluster_gave_up_is_not_resumed(router, client):
    with pytest.raises(BatonError, match="stopping") as caught:
        list(client.generate("give up"))
    assert len(router.requests) == 1 and caught.value.retry_after_s is None


def test_a_new_call_tries_each_router_once(router):
    with StubRouter() as gone:
        pass
    with Client([gone.address, router.address]) as client:
        assert client.status().workers and len(list(client.generate("hi"))) == 2
    with Client([gone.address] * 2) as client, pytest.raises(BatonError, match="failed to connect"):
        list(client.generate("hi"))


@pytest.mark.parametrize(
    ("order", "prompt", "message"),
    [
        (1, "outage", "^no prefill worker is alive; failed to connect"),
        (-1, "refuse", "^the prompt is too long$"),
    ],
)
def test_a_router_that_is_down_does_not_hide_anothers_refusal(router, order, prompt, message):
    with StubRouter() as gone:
        pass
    with Client([router.address, gone.address][::order]) as client, pytest.raises(BatonError, match=message):
        list(client.generate(prompt))


def test_ignores_proxy_variables(router, monkeypatch):
    with StubRouter() as not_a_proxy:
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("grpc_proxy", f"http://{not_a_proxy.address}")
        with Client(router.address) as client:
            assert client.status().workers[0].id == "decode-0"


async def test_the_async_client(router):
    async with AsyncClient(router.address) as client:
        assert [response.text async for response in client.generate("hi")] == ["Hel", "lo"]
        assert "".join([response.text async for response in client.generate("cut")]) == "手!Hello"
        assert (await client.status()).workers[0].id == "decode-0"
        with pytest.raises(BatonError, match="too long"):
            await anext(client.generate("refuse"))
        await client.shutdown()
    assert await asyncio.to_thread(router.stopped.wait, 5)


async def test_leaving_the_async_loop_cancels(router):
    async with AsyncClient(router.address) as client:
        async for _ in client.generate("hang"):
            break
        assert await asyncio.to_thread(router.call_ended.wait, 5)


def test_the_command_line_prints_reasoning_apart_and_calls_last(router):
    options = ["--think", "max", "--system", "Be brief.", "--tools", '[{"name": "f"}]', "--schema", "{}"]
    result = CliRunner().invoke(app, ["generate", "hi", *options, "--address", router.address])
    assert (result.stderr, result.stdout) == ("Hm.\n", "Hello\nf({})\n")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    chat = Chat(messages=messages, tools=[{"name": "f"}], reasoning_effort="REASONING_EFFORT_MAX")
    assert (router.requests[0].chat, router.requests[0].sampling.structured_outputs.json) == (chat, "{}")
