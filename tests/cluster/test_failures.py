"""A cluster with no room to spare, whose workers then die one by one. The tests run in order."""

import asyncio
import os
import signal

import grpc
import pytest
from running import SEEDED, TAPPED, eventually, job, outgrowing, running

from baton import BatonError

CRAMPED = {
    # Room for the longest prompt only chunk by chunk, and for little beside it.
    "prefill": {"replicas": 2, "pool_bytes": "36MiB", "engine": TAPPED},
    "decode": {"replicas": 2, "pool_bytes": "24MiB", "engine": TAPPED},
    "store": {"bytes": "1MiB"},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cramped"), CRAMPED) as cluster:
        yield cluster


def signal_the_busy(cluster, role, number=signal.SIGKILL):
    (worker,) = [worker for worker in cluster.workers(role) if worker.used_blocks]
    os.kill(worker.pid, number)
    return worker.pid


async def test_prompts_that_fit_the_prefill_pool_only_chunk_by_chunk(cluster, plain):
    jobs = [job(2300, 6), job(2300, 6, seed=1), *(job(length, 6, SEEDED) for length in (191, 511, 1023, 600))]
    with cluster.counting() as counts:
        assert await cluster.answers(jobs) == plain.answers(jobs)
    assert counts["computed_tokens/prefill"] == sum(len(tokens) for tokens, _ in jobs)


async def test_a_stream_leaves_a_frozen_decoder_which_rejoins_empty_when_it_wakes(cluster, plain):
    one = job(300, 80, SEEDED, seed="frozen")
    seen = []
    answer = asyncio.create_task(cluster.answer(*one, on_token=seen.append))
    await eventually(lambda: len(seen) > 10)
    pid = signal_the_busy(cluster, "decode", signal.SIGSTOP)
    try:
        assert [await answer] == plain.answers([one])
    finally:
        os.kill(pid, signal.SIGCONT)
    await eventually(lambda: all(worker.state == "ready" for worker in cluster.workers()))
    cluster.wait_until_idle()


async def test_a_stream_outlives_its_decoder(cluster, plain):
    one = job(300, 80, SEEDED, seed="decoder")
    seen = []
    with cluster.counting() as counts:
        answer = asyncio.create_task(cluster.answer(*one, on_token=seen.append))
        await eventually(lambda: len(seen) > 10)
        signal_the_busy(cluster, "decode")
        assert [await answer] == plain.answers([one])
    assert counts["recomputed_tokens"] > 0
    assert sorted(worker.state for worker in cluster.workers("decode")) == ["dead", "ready"]


async def test_a_stream_outlives_its_prefill_worker_in_mid_transfer(cluster, plain):
    one = job(1500, 6, SEEDED, seed="prefill")
    with cluster.counting():
        with cluster.tap.switch("hold"):
            answer = asyncio.create_task(cluster.answer(*one))
            await eventually(cluster.tap.is_holding)
            signal_the_busy(cluster, "prefill")
        assert [await answer] == plain.answers([one])


async def test_with_the_store_full_too_victims_are_prefilled_again(cluster, plain):
    jobs = outgrowing(seed=0, max_tokens=400)
    await cluster.forget_long_answers()
    with cluster.counting() as counts:
        assert await cluster.answers(jobs) == plain.answers(jobs)
    assert counts["evictions"] > 0 and counts["retractions"] == 0 and counts["recomputed_tokens"] > 0
    # Each prefill samples one token. The decoder computes the others, and nothing else.
    assert counts["computed_tokens/decode"] == 6 * 399 - counts["evictions"]


async def test_without_a_decoder_streams_fail_at_once_and_say_why(cluster):
    seen = []
    answer = asyncio.create_task(cluster.answer(*job(10, 3000), on_token=seen.append))
    await eventually(lambda: len(seen) > 3)
    signal_the_busy(cluster, "decode")
    for request in (answer, cluster.answer(*job(10, 5))):
        with pytest.raises(BatonError, match="no decode worker is alive") as failure:
            await asyncio.wait_for(request, 20)
        assert failure.value.code == grpc.StatusCode.UNAVAILABLE
    assert cluster.http.get("/health").status_code == 503
    cluster.wait_until_idle()
