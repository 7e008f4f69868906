"""Overload shows as waiting before the first token, or as a prompt refusal."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
from running import eventually, job, prompt

from baton import AsyncClient, BatonError


@asynccontextmanager
async def pool_full(cluster):
    """Six streams that stay in their hand-off, so that nothing else is admitted."""
    await cluster.forget_long_answers()
    with cluster.tap.switch("hold"):
        blockers = asyncio.ensure_future(cluster.answers([job(20, 2, seed=number) for number in range(6)]))
        await eventually(lambda: cluster.metrics()["running_requests/decode"] == 6)
        await eventually(lambda: cluster.workers("prefill")[0].used_blocks)
        await asyncio.sleep(0.5)
        yield
    await blockers
    cluster.tap.is_holding()


async def drain(client, tokens, **options):
    return [response async for response in client.generate(tokens, **{"max_tokens": 2, **options})]


def queued(cluster, count):
    return eventually(lambda: cluster.metrics()["queued_requests"] == count)


async def test_a_full_queue_refuses_new_requests_with_a_time_to_retry(cluster):
    async with AsyncClient(cluster.grpc) as client:
        async with pool_full(cluster):
            waiting = asyncio.gather(*(drain(client, [5, 6]) for _ in range(48)))
            await queued(cluster, 48)
            with pytest.raises(BatonError, match="retry in") as refusal:
                await drain(client, [5, 6])
            reply = cluster.http.post("/v1/completions", json={"prompt": [5], "stream": True})
            other_tenant = asyncio.create_task(drain(client, [5, 6], tenant="other"))
            await queued(cluster, 49)
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert 1 <= refusal.value.retry_after_s <= 60
        assert reply.status_code == 429 and 1 <= int(reply.headers["retry-after"]) <= 60
        assert all(responses[-1].finish_reason for responses in [*await waiting, await other_tenant])


async def test_a_deadline_that_passes_in_the_queue_costs_no_step(cluster):
    with cluster.counting() as counts:
        async with AsyncClient(cluster.grpc) as client, pool_full(cluster):
            with pytest.raises(BatonError) as expiry:
                await drain(client, prompt(1000), timeout=0.3)
            await queued(cluster, 0)
            before = cluster.metrics()["computed_tokens/prefill"]
    assert expiry.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert cluster.metrics()["computed_tokens/prefill"] == before and counts["refusals"] == 0


@pytest.mark.slow
async def test_priority_goes_first(cluster):
    order = []
    async with AsyncClient(cluster.grpc) as client:

        async def one(priority):
            await drain(client, prompt(200, priority), priority=priority)
            order.append(priority)

        async with pool_full(cluster):
            waiting = [asyncio.create_task(one(priority)) for priority in range(14)]
            await queued(cluster, 14)
            waiting.append(asyncio.create_task(one(-1)))
            await queued(cluster, 15)
        await asyncio.gather(*waiting)
    assert order.index(-1) < 6


@pytest.mark.slow
async def test_a_short_prompt_passes_a_long_one_on_the_same_prefill_worker(cluster, plain):
    long, short = job(4000, 2, seed="long"), job(50, 2, seed="short")
    first = asyncio.create_task(cluster.answer(*long))
    await eventually(lambda: cluster.workers("prefill")[0].used_blocks)
    assert [await cluster.answer(*short)] == plain.answers([short])
    assert not first.done()
    assert [await first] == plain.answers([long])


@pytest.mark.slow
async def test_a_pool_held_nearly_full_makes_no_storm_of_retractions(cluster):
    with cluster.counting() as counts:
        async with AsyncClient(cluster.grpc) as client:
            jobs = [drain(client, prompt(230, n), max_tokens=30 + n, ignore_eos=True) for n in range(24)]
            answers = await asyncio.gather(*jobs)
    assert [responses[-1].usage.completion_tokens for responses in answers] == list(range(30, 54))
    assert counts["retractions"] == 0
