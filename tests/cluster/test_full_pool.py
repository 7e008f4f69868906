"""More than the decoder's pool holds, with room in the store."""

import asyncio

import pytest
from running import eventually, job, outgrowing
from tapping import compare_bytes


@pytest.fixture(autouse=True)
async def surprised(cluster):
    await cluster.forget_long_answers()


def retracted(cluster, times=1):
    before = cluster.metrics()["retractions"]
    return eventually(lambda: cluster.metrics()["retractions"] >= before + times)


async def test_streams_take_turns_in_the_store_and_come_back_exact(cluster, plain):
    jobs = outgrowing(seed=0)
    with cluster.counting() as counts, cluster.tap.recording() as records:
        answers = await cluster.answers(jobs)
    assert answers == plain.answers(jobs)
    assert counts["retractions"] >= 12
    assert counts["recomputed_tokens"] == counts["evictions"] == 0
    assert counts["computed_tokens/decode"] == 6 * 329
    compared = compare_bytes(records)
    assert compared["restored"] and not compared["different"]


@pytest.mark.slow
async def test_a_snapshot_damaged_in_the_store_is_prefilled_again(cluster, plain):
    jobs = outgrowing(seed=0)
    cluster.tap.damage("retraction", 0)
    with cluster.counting() as counts:
        assert await cluster.answers(jobs) == plain.answers(jobs)
    assert counts["damaged_moves"] == 1 and counts["recomputed_tokens"] > 0


@pytest.mark.slow
async def test_cancelling_streams_while_they_rotate_frees_everything(cluster, plain):
    answers = asyncio.ensure_future(cluster.answers(outgrowing(seed=0, max_tokens=3000)))
    await retracted(cluster, times=3)
    answers.cancel()
    await eventually(cluster.is_idle)
    one = job(70, 4)
    assert [await cluster.answer(*one)] == plain.answers([one])
