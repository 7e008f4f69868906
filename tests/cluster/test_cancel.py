"""However and whenever a request ends early, every block comes back. The fixture checks that."""

import asyncio
import random

import grpc
import httpx
import pytest
from running import Answer, eventually, job, prompt

from baton import BatonError
from baton.v1.inference_pb2 import GenerateRequest
from baton.v1.inference_pb2_grpc import InferenceServiceStub


async def test_in_the_middle_of_a_prefill(cluster):
    with cluster.counting() as counts:
        answer = asyncio.create_task(cluster.answer(*job(4000, 50, seed="cancel")))
        await eventually(lambda: cluster.workers("prefill")[0].used_blocks)
        answer.cancel()
        await eventually(cluster.is_idle)
    assert 0 < counts["computed_tokens/prefill"] < 4000
    assert counts["computed_tokens/decode"] == 0


async def test_blocks_stay_quarantined_until_a_late_transfer_has_landed(cluster, plain):
    with cluster.tap.switch("hold"):
        answer = asyncio.create_task(cluster.answer(*job(100, 50, seed="late")))
        await eventually(cluster.tap.is_holding)
        held = cluster.workers("decode")[0].used_blocks
        answer.cancel()
        await eventually(lambda: not cluster.workers("prefill")[0].used_blocks)
        await asyncio.sleep(0.3)
        assert cluster.workers("decode")[0].used_blocks == held > 0
        one = job(100, 8, seed="next")
        following = asyncio.create_task(cluster.answer(*one))
        await eventually(lambda: cluster.workers("decode")[0].used_blocks > held)
    assert [await following] == plain.answers([one])
    cluster.tap.is_holding()


async def test_at_random_moments_beside_streams_that_go_on(cluster, plain):
    rng = random.Random(0)
    kept = [job(30 + 100 * number, 60, seed="kept") for number in range(3)]

    async def cancelled(number):
        await asyncio.sleep(rng.uniform(0, 3))
        answer = asyncio.create_task(cluster.answer(*job(rng.randrange(1, 600), 500, seed=number)))
        await asyncio.sleep(rng.choice([0.002, 0.02, 0.2, 1]) * rng.random())
        answer.cancel()

    answers, *_ = await asyncio.gather(cluster.answers(kept), *map(cancelled, range(40)))
    assert answers == plain.answers(kept)


def test_by_a_deadline(cluster):
    with cluster.counting() as counts, pytest.raises(BatonError) as expiry:
        list(cluster.client.generate(prompt(10), max_tokens=4000, ignore_eos=True, timeout=0.5))
    assert expiry.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert counts["computed_tokens/decode"] < 3999


@pytest.mark.parametrize("stream", [True, False])
def test_by_closing_an_http_connection(cluster, stream):
    body = {"prompt": prompt(10), "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    with cluster.counting() as counts:
        if stream:
            with cluster.http.stream("POST", "/v1/completions", json=body) as response:
                assert next(response.iter_lines()).startswith("data: ")
        else:
            with pytest.raises(httpx.ReadTimeout):
                cluster.http.post("/v1/completions", json=body, timeout=0.5)
    assert counts["computed_tokens/decode"] < 3999


@pytest.mark.slow
async def test_a_client_that_stops_reading_loses_its_blocks_but_no_token(cluster, plain):
    tokens, sampling = job(20, 700, seed="slow")
    options = [("grpc.http2.bdp_probe", 0)]  # Or gRPC would buffer megabytes for it.
    async with grpc.aio.insecure_channel(cluster.grpc, options) as channel:
        request = GenerateRequest(token_ids={"ids": tokens}, sampling={**sampling, "logprobs": -1})
        call = InferenceServiceStub(channel).Generate(request)
        responses = [await call.read()]
        await eventually(
            lambda: not any(worker.used_blocks or worker.running for worker in cluster.workers())
        )
        assert cluster.metrics()["streams"] == 1
        while response := await call.read():
            responses.append(response)
    assert [Answer.of(responses)] == plain.answers([(tokens, sampling)])
