"""A cluster with no room to spare, whose only decoder then dies. The tests run in order."""

import asyncio
import os
import signal

import grpc
import pytest
from running import SEEDED, TAPPED, eventually, job, outgrowing, prompt, running

from baton import BatonError

pytestmark = pytest.mark.slow

CRAMPED = {
    # Room for the longest prompt only chunk by chunk, and for little beside it.
    "prefill": {"replicas": 2, "pool_bytes": "36MiB", "engine": TAPPED},
    "decode": {"pool_bytes": "24MiB", "engine": TAPPED},
    "store": {"bytes": "1MiB"},
    "health": {"outage_s": 1, "suspect_s": 60},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cramped"), CRAMPED) as cluster:
        yield cluster


async def test_prompts_that_fit_the_prefill_pool_only_chunk_by_chunk(cluster, plain):
    jobs = [job(2300, 6), job(1024, 6), *(job(length, 6, SEEDED) for length in (191, 511, 1023, 600))]
    with cluster.counting() as counts:
        assert await cluster.answers(jobs) == plain.answers(jobs)
    assert counts["computed_tokens/prefill"] == sum(len(tokens) for tokens, _ in jobs)


async def test_a_prefix_is_fetched_from_the_other_prefill_worker_and_forgotten_with_it(cluster, plain):
    prefix = prompt(512, "peers")
    jobs = [(prefix + own, sampling) for own, sampling in (job(1, 2), job(600, 2), job(601, 2, SEEDED))]
    with cluster.counting() as counts:
        await cluster.answer(*jobs[0])
        answers = await cluster.answers(jobs[1:])
    assert answers == plain.answers(jobs[1:])
    assert [answer.cached_tokens for answer in answers] == [512, 512] and counts["fetched_prefixes"] == 1

    known = cluster.metrics()["known_prefixes"]
    os.kill(cluster.workers("prefill")[0].pid, signal.SIGKILL)
    await eventually(lambda: 0 < cluster.metrics()["known_prefixes"] < known)


async def test_with_the_store_full_too_victims_are_prefilled_again(cluster, plain):
    jobs = outgrowing(seed=0, max_tokens=400)
    await cluster.forget_long_answers()
    with cluster.counting() as counts:
        assert await cluster.answers(jobs) == plain.answers(jobs)
    assert counts["evictions"] > 0 and counts["retractions"] == 0 and counts["recomputed_tokens"] > 0
    # Each prefill samples one token. The decoder computes the others, and nothing else.
    assert counts["computed_tokens/decode"] == 6 * 399 - counts["evictions"]


async def test_without_a_decoder_streams_fail_when_the_outage_is_over_and_say_why(cluster):
    seen = []
    answer = asyncio.create_task(cluster.answer(*job(10, 3000), on_token=seen.append))
    await eventually(lambda: len(seen) > 3)
    os.kill(cluster.workers("decode")[0].pid, signal.SIGKILL)
    for request in (answer, cluster.answer(*job(10, 5))):
        with pytest.raises(BatonError, match="no decode worker is alive") as failure:
            await asyncio.wait_for(request, 20)
        assert failure.value.code == grpc.StatusCode.UNAVAILABLE
    assert cluster.http.get("/health").status_code == 503
    cluster.wait_until_idle()
