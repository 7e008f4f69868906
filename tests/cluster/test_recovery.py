"""Streams outlive their workers and routers, and their answers stay exact. The tests run in order."""

import asyncio
import json
import os
import signal
import uuid
from contextlib import contextmanager

import grpc
import msgspec
import pytest
from chaos import Chaos
from running import GREEDY, SEEDED, TAPPED, Answer, eventually, job, outgrowing, prompt, running
from services import RedisServer
from tapping import DEADLY_SEED, compare_offered

from baton import AsyncClient, BatonError
from baton.v1 import inference_pb2, inference_pb2_grpc
from router.resume import Claim
from router.trials import MAX_FAILURES

SUSPECT_S = 4
OVERLAPPED = {**TAPPED, "async_scheduling": True}
CONFIG = {
    "prefill": {"pool_bytes": "128MiB", "engine": OVERLAPPED},
    "decode": {"replicas": 2, "pool_bytes": "24MiB", "engine": OVERLAPPED},
    "store": {"bytes": "128MiB"},
    "router": {"replicas": 2},
    "health": {"suspect_s": SUSPECT_S},
}
TOKENS = 130
SCHEMA = {"type": "string", "pattern": "^[0-9]{60}-[0-9]{69}$"}


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, redis):
    with running(tmp_path_factory.mktemp("recovery"), {**CONFIG, "redis": {"url": redis.url}}) as cluster:
        yield cluster


def ready(cluster, role="decode"):
    return [worker for worker in cluster.workers(role) if worker.state == "ready"]


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def on_one_decoder(cluster, start, started):
    """Calls `start` while the other decoder is frozen, and returns the busy one and what `start` gave."""
    await eventually(lambda: len(ready(cluster)) == 2, 180)
    other, busy = ready(cluster)
    with frozen(other.pid):
        await eventually(lambda: len(ready(cluster)) == 1)
        result = start()
        await eventually(lambda: result.done() or started())
    await eventually(lambda: len(ready(cluster)) == 2)
    return busy, result


class Streams:
    """An answer of each kind, each of which passes a checkpoint within 25 tokens."""

    def __init__(self, cluster, plain):
        self.cluster, self.plain = cluster, plain
        # Or a prefix that an earlier test has left would serve instead of the checkpoint.
        self.salt = {"cache_salt": uuid.uuid4().hex}
        stops = {"seed": 3, "min_tokens": TOKENS - 10, "stop_token_ids": list(range(20, 140))}
        self.jobs = [
            job(500, TOKENS, GREEDY),
            job(245, TOKENS, {**SEEDED, "presence_penalty": 0.4, "repetition_penalty": 1.2}),
            (prompt(235), {"max_tokens": TOKENS, **stops}),
        ]
        self.unseeded, self.unseeded_responses = job(250, TOKENS, {}), []

    async def survive(self, disturb):
        """Returns the increase of each metric."""
        cluster = self.cluster

        def start():
            exact = [cluster.answer(tokens, sampling | self.salt) for tokens, sampling in self.jobs]
            return asyncio.gather(self._unseeded(), asyncio.to_thread(self._json), *exact)

        with cluster.counting() as counts:
            checkpoints = cluster.metrics()["checkpoints"]
            busy, answers = await on_one_decoder(
                cluster, start, lambda: cluster.metrics()["checkpoints"] == checkpoints + 5
            )
            await disturb(busy, answers)
            unseeded, document, *exact = await answers
        assert exact == self.plain.answers(self.jobs)
        tokens, sampling = self.unseeded
        assert [unseeded] == self.plain.answers([(tokens, {**sampling, "seed": self._drawn_seed()})])
        assert document == self._plain_json() and len(json.loads(document)) == 130
        return counts

    async def _unseeded(self):
        async with AsyncClient(self.cluster.grpc) as client:
            stream = client.generate(self.unseeded[0], logprobs=-1, **self.unseeded[1])
            self.unseeded_responses = [response async for response in stream]
        return Answer.of(self.unseeded_responses)

    def _drawn_seed(self):
        return msgspec.msgpack.decode(self.unseeded_responses[0].resume_token[32:], type=Claim).seed

    def _json(self):
        body = {"prompt": prompt(240), "max_tokens": 500, "seed": 5, **self.salt}
        reply = self.cluster.http.post(
            "/v1/completions", json={**body, "structured_outputs": {"json": SCHEMA}}
        )
        return reply.json()["choices"][0]["text"]

    def _plain_json(self):
        from vllm.sampling_params import StructuredOutputsParams

        structured = StructuredOutputsParams(json=SCHEMA)
        sampling = {"max_tokens": 500, "seed": 5, "structured_outputs": structured}
        return self.plain.outputs([{"prompt_token_ids": prompt(240)}], [sampling])[0].outputs[0].text


async def test_streams_leave_a_hung_engine_which_serves_again_when_it_wakes(cluster, plain):
    async def hang(busy, answers):
        with cluster.tap.switch(f"hang-{busy.pid}"):
            await eventually(lambda: cluster.states("decode")[busy.id] == "suspect")
            await asyncio.wait([answers])
            assert cluster.states("decode")[busy.id] == "suspect"
        await eventually(lambda: cluster.states("decode")[busy.id] == "ready")

    counts = await Streams(cluster, plain).survive(hang)
    assert counts["recoveries"] == 5 and 0 < counts["recomputed_tokens"] < 5 * TOKENS


async def test_streams_outlive_redis_rays_head_and_the_supervisor(cluster, plain, redis):
    def pids():
        return {name: member.pid for name, member in cluster.members().items()}

    one, seen, before = job(500, TOKENS, GREEDY), [], pids()
    with cluster.counting() as counts:
        answer = asyncio.create_task(cluster.answer(*one, on_token=seen.append))
        await eventually(lambda: seen)
        redis.kill()
        cluster.ray_head().kill()
        cluster.kill_supervisor()
        assert (await asyncio.to_thread(cluster.adopt))[0] == cluster.grpc
        redis.start()
        assert [await answer] == plain.answers([one])
    assert pids() == before and counts["recomputed_tokens"] == 0


@pytest.mark.slow
async def test_a_full_decoder_passes_streams_to_one_with_room(cluster, plain):
    jobs = outgrowing(seed=0, max_tokens=400)
    await cluster.forget_long_answers()
    with cluster.counting() as counts:
        _, answers = await on_one_decoder(
            cluster,
            lambda: asyncio.ensure_future(cluster.answers(jobs)),
            lambda: cluster.metrics()["running_requests/decode"] == 6,
        )
        assert await answers == plain.answers(jobs)
    assert counts["migrations"] > 0 and counts["recomputed_tokens"] == 0, counts


async def test_a_drain_moves_the_cache_and_computes_nothing_again(cluster, plain):
    compared = {}

    async def drain(busy, _):
        with cluster.tap.recording() as records:
            cluster.tap.damage("transit", 3)
            cluster.client.drain(busy.id)
            await eventually(lambda: cluster.states("decode").get(busy.id) not in ("ready", "draining"))
        compared.update(compare_offered(records))

    counts = await Streams(cluster, plain).survive(drain)
    assert (counts["migrations"], counts["damaged_moves"], counts["recomputed_tokens"]) == (5, 1, 0)
    assert compared["handed off"] >= 5 * 8 and "different" not in compared


def cut_off(cluster, request, tokens):
    """The first responses to a request, and what resumes it. Its call stays open."""
    channel = grpc.insecure_channel(cluster.grpc)
    call, responses = inference_pb2_grpc.InferenceServiceStub(channel).Generate(request), []
    while sum(len(response.token_ids) for response in responses) < tokens:
        responses.append(next(call))
    token = [response.resume_token for response in responses if response.resume_token][-1]
    ids = [token for response in responses for token in response.token_ids]
    return call, responses, inference_pb2.Resume(token=token, token_ids=ids)


def resume_at(address, request, resume):
    resumed = inference_pb2.GenerateRequest(resume=resume)
    resumed.MergeFrom(request)
    with grpc.insecure_channel(address) as channel:
        return list(inference_pb2_grpc.InferenceServiceStub(channel).Generate(resumed))


def routers(cluster):
    return [router.grpc_address for router in cluster.client.status().routers]


def test_a_stop_string_is_found_across_the_cut(cluster, plain):
    from vllm.sampling_params import SamplingParams

    sampling = {"max_tokens": 80, "seed": 21, "ignore_eos": True}
    ids = plain.outputs(["Once"], [sampling])[0].outputs[0].token_ids
    decode = plain.llm.get_tokenizer().decode
    cut = next(n for n in range(20, 70) if (text := decode(ids[n - 2 : n + 2])).isascii() and len(text) > 6)
    sampling["stop"] = [decode(ids[cut - 2 : cut + 2])]
    expected = plain.llm.generate(["Once"], SamplingParams(**sampling), use_tqdm=False)[0].outputs[0]
    assert len(expected.token_ids) == cut + 2

    request = inference_pb2.GenerateRequest(text="Once", sampling=sampling)
    call, _, resume = cut_off(cluster, request, 1)
    call.cancel()
    del resume.token_ids[:]
    resume.token_ids.extend(ids[:cut])
    had = decode(ids[:cut], skip_special_tokens=True)[: 1 - len(sampling["stop"][0])]
    rest = resume_at(routers(cluster)[1], request, resume)
    assert had + "".join(response.text for response in rest) == expected.text
    assert [token for response in rest for token in response.token_ids] == list(ids[cut : cut + 2])
    assert rest[-1].usage.completion_tokens == cut + 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda request, resume: setattr(request, "tenant", "other"), "another request"),
        (lambda request, resume: setattr(resume, "token", resume.token[:-1]), "another request"),
        (lambda request, resume: resume.token_ids.append(1024), "outside the vocabulary"),
        (lambda request, resume: resume.token_ids.extend([5] * 200), "nothing of the answer"),
    ],
)
def test_a_bad_resume_is_refused_with_its_cause(cluster, change, cause):
    request = inference_pb2.GenerateRequest(text="Once", sampling={"max_tokens": 200, "ignore_eos": True})
    call, _, resume = cut_off(cluster, request, 1)
    call.cancel()
    change(request, resume)
    with pytest.raises(grpc.RpcError, match=cause) as refusal:
        resume_at(cluster.grpc, request, resume)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    cluster.wait_until_idle()


async def test_the_client_resumes_through_another_router_which_adopts_the_stream(cluster, plain):
    first, second = reversed(cluster.client.status().routers)
    tokens, sampling = job(240, 120, SEEDED, "router")
    (expected,) = plain.outputs([{"prompt_token_ids": tokens}], [sampling])
    with cluster.counting() as counts:
        async with AsyncClient([first.grpc_address, second.grpc_address]) as client:
            stream = client.generate(tokens, **sampling)
            responses = [await anext(stream) for _ in range(10)]
            with frozen(first.pid):  # So that it dies with tokens which it has not passed on.
                await asyncio.sleep(0.5)
                os.kill(first.pid, signal.SIGKILL)
            responses += [response async for response in stream]
    assert [token for response in responses for token in response.token_ids] == list(
        expected.outputs[0].token_ids
    )
    assert "".join(response.text for response in responses) == expected.outputs[0].text
    assert counts["recomputed_tokens"] == 0 and counts["computed_tokens/prefill"] == 240


async def test_a_short_run_of_chaos_loses_and_changes_no_stream(cluster, redis):
    await eventually(lambda: list(cluster.states("router").values()).count("ready") == 2, 120)
    faults = [("freeze", "redis"), ("freeze", "prefill"), ("kill", "store"), ("kill", "decode")]
    faults += [("freeze", "router"), ("drain", "router")]
    counts = await Chaos(cluster, redis, seed=0, longest_freeze_s=SUSPECT_S + 2).run(faults)
    assert counts["exact"] >= 4 and counts["lost"] == counts["changed"] == 0
    await eventually(lambda: cluster.members() and cluster.is_idle(), 120)


@pytest.mark.slow
async def test_nan_takes_a_decoder_out_and_a_damaged_checkpoint_is_passed_over(cluster, plain):
    async def spoil(busy, _):
        cluster.tap.damage("transit", 0)
        with cluster.tap.switch(f"nan-{busy.pid}"):
            await eventually(lambda: cluster.states("decode").get(busy.id) in ("dead", None))

    counts = await Streams(cluster, plain).survive(spoil)
    assert (counts["recoveries"], counts["damaged_moves"]) == (4, 1)


@pytest.mark.slow
async def test_a_request_that_kills_its_workers_fails_alone(cluster, plain):
    await eventually(lambda: len(ready(cluster)) == 2, 180)
    jobs = [job(240 + number, 300, SEEDED, "bystander") for number in range(4)]
    seen = [[] for _ in jobs]
    with cluster.tap.switch("deadly"):
        bystanders = asyncio.gather(
            *(cluster.answer(*one, s.append) for one, s in zip(jobs, seen, strict=True))
        )
        await eventually(lambda: all(seen))
        with pytest.raises(BatonError, match=f"{MAX_FAILURES} placements failed in a row"):
            await cluster.answer(*job(100, 50, {"seed": DEADLY_SEED}))
        assert await bystanders == plain.answers(jobs)
    await eventually(lambda: (len(ready(cluster, "prefill")), len(ready(cluster))) == (1, 2), 180)
    cluster.wait_until_idle()
