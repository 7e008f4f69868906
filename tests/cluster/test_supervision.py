"""The control plane under real streams. The tests run in order; tests/deploy has the other cases."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest
from running import LOGITS, SEEDED, eventually, has_ended, job, running
from services import RedisServer

POOL = {"pool_bytes": "64MiB", "engine": {"max_model_len": 4096, **LOGITS}}


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, redis):
    config = {"prefill": POOL, "decode": POOL, "store": {"bytes": "64MiB"}, "redis": {"url": redis.url}}
    with running(tmp_path_factory.mktemp("supervised"), config) as cluster:
        yield cluster


@asynccontextmanager
async def undisturbed(cluster, plain, seed):
    """Runs one stream over and over while the block lasts. Each must be exact."""
    one, seen, answers, ending = job(300, 60, SEEDED, seed), [], [], asyncio.Event()

    async def repeat():
        while not ending.is_set():
            answers.append(await cluster.answer(*one, on_token=seen.append))

    streams = asyncio.create_task(repeat())
    try:
        await eventually(lambda: len(seen) > 3)
        yield
    finally:
        ending.set()
        await streams
    assert answers == plain.answers([one]) * len(answers)


def pids(cluster):
    return {name: member.pid for name, member in cluster.members().items()}


async def test_streams_outlive_redis_rays_head_and_the_supervisor(cluster, plain, redis):
    before = pids(cluster)
    async with undisturbed(cluster, plain, "control"):
        redis.kill()
        cluster.ray_head().kill()
        cluster.kill_supervisor()
        assert (await asyncio.to_thread(cluster.adopt))[0] == cluster.grpc
        redis.start()
    assert pids(cluster) == before


async def test_streams_outlive_the_drain_of_the_only_decoder_and_the_death_of_the_store(cluster, plain):
    before = pids(cluster)
    async with undisturbed(cluster, plain, "drain"):
        cluster.client.drain("decode-0")
        os.kill(before["store-0"], signal.SIGKILL)
        await eventually(lambda: cluster.states("decode") == {"decode-1": "ready"}, 180)
    assert has_ended(before["decode-0"]) and cluster.states("store") == {"store-1": "ready"}


async def test_a_router_that_is_sent_sigterm_finishes_its_stream_and_is_replaced(cluster, plain):
    one, seen = job(300, 60, SEEDED, "router"), []
    answer = asyncio.create_task(cluster.answer(*one, on_token=seen.append))
    await eventually(lambda: seen)
    os.kill(pids(cluster)["router-0"], signal.SIGTERM)
    await eventually(lambda: cluster.http.get("/health").status_code == 503)
    assert [await answer] == plain.answers([one])
    await eventually(lambda: cluster.states("router") == {"router-1": "ready"}, 120)
    assert await cluster.answers([job(20, 4)]) == plain.answers([job(20, 4)])
