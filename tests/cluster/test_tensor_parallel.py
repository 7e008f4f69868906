"""One rank prefills and two decode. Their logits differ in rounding, so this compares bytes."""

import asyncio
import os
import signal

import psutil
import pytest
from running import TAPPED, eventually, job, running
from tapping import compare_bytes

from baton import BatonError

pytestmark = pytest.mark.slow

TWO_RANKS = {**TAPPED, "tensor_parallel_size": 2, "max_num_seqs": 4}
UNEQUAL = {
    "prefill": {"pool_bytes": "64MiB", "engine": TAPPED},
    # 58 blocks: two streams of 768 tokens.
    "decode": {"pool_bytes": "8MiB", "max_stall_s": 0.2, "engine": TWO_RANKS},
    "health": {"outage_s": 0, "suspect_s": 60},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("unequal"), UNEQUAL) as cluster:
        yield cluster


async def test_every_rank_gets_the_sources_bytes_through_hand_off_and_retraction(cluster):
    jobs = [job(745, 80), job(490, 80)]
    await cluster.forget_long_answers()
    with cluster.counting() as counts, cluster.tap.recording() as records:
        together = await cluster.answers(jobs)
    compared = compare_bytes(records)
    assert (
        counts["retractions"]
        and compared["handed off"]
        and compared["restored"]
        and not compared["different"]
    )
    landed = {}
    for record in records:
        if record["event"] != "offered":
            landed.setdefault(record["pid"], []).append((record["block"], record["sha256"]))
    first, second = landed.values()
    assert sorted(first) == sorted(second)
    assert together[0] == await cluster.answer(*jobs[0])


async def test_two_streams_that_fill_the_pool_exactly_need_no_retraction(cluster):
    with cluster.counting() as counts:
        answers = await cluster.answers([job(490, 40, seed=seed) for seed in range(2)])
    assert cluster.workers("decode")[0].total_blocks == 2 * (3 + 26)
    assert [len(answer.tokens) for answer in answers] == [40, 40] and counts["retractions"] == 0


async def test_one_rank_with_damaged_bytes_fails_the_move(cluster):
    cluster.tap.damage("transit", 0)
    with cluster.counting() as counts:
        assert len((await cluster.answer(*job(100, 4))).tokens) == 4
    assert counts["damaged_moves"] == 1


async def test_the_ranks_fail_as_one(cluster):
    (decoder,) = cluster.workers("decode")
    ranks = [child for child in psutil.Process(decoder.pid).children() if "Worker" in child.name()]
    seen = []
    answer = asyncio.create_task(cluster.answer(*job(10, 3000), on_token=seen.append))
    await eventually(lambda: len(seen) > 3)
    os.kill(ranks[1].pid, signal.SIGKILL)
    with pytest.raises(BatonError, match="no decode worker is alive"):
        await asyncio.wait_for(answer, 60)
    assert len(ranks) == 2 and not psutil.wait_procs(ranks, 30)[1]
