"""Expert parallelism on three Ray nodes: TP+EP prefills, and DP+EP decodes across two nodes.

Sharded experts round differently from one engine's, so bit-for-bit comparisons are with this cluster's own
undisturbed answers. The tests run in order.
"""

import asyncio
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from running import SEEDED, TAPPED, eventually, has_ended, job, outgrowing, running
from services import RayCluster
from tapping import compare_bytes

from deploy import doctor

pytestmark = pytest.mark.slow

ENGINE = {**TAPPED, "async_scheduling": True, "enable_expert_parallel": True, "dp_sync_interval": 4}
SHARDED = {
    "prefill": {
        "pool_bytes": "128MiB",
        "node_labels": {"pool": "prefill"},
        "engine": {**ENGINE, "tensor_parallel_size": 2},
    },
    "decode": {
        "pool_bytes": "12MiB",
        "max_stall_s": 0.5,
        "node_labels": {"pool": "decode"},
        "engine": {**ENGINE, "data_parallel_size": 2},
    },
    "log_format": "json",
    "store": {"bytes": "256MiB"},
    "health": {"suspect_s": 60},
    "router": {"drain_s": 120},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    config = SHARDED | {
        role: {**SHARDED[role], "env": {"BATON_TAP": str(folder)}} for role in ("prefill", "decode")
    }
    with RayCluster(labels={"pool": "prefill"}) as ray:
        for _ in range(2):
            ray.add_node(labels={"pool": "decode"})
        with running(folder, config, environment=ray.environment) as cluster:
            yield cluster


def ranks(cluster):
    return [worker for worker in cluster.workers("decode") if worker.state == "ready"]


async def disturbed(cluster, disturb):
    """An answer that is disturbed after a few tokens, and the undisturbed one."""
    one, seen = job(300, 120, SEEDED), []
    expected = await cluster.answer(*one)
    answer = asyncio.create_task(cluster.answer(*one, on_token=seen.append))
    await eventually(lambda: len(seen) > 5)
    await disturb()
    return await answer, expected


def test_the_ranks_are_on_two_nodes_and_listen_only_on_loopback(cluster):
    processes = [psutil.Process(worker.pid) for worker in ranks(cluster)]
    assert [(worker.group, worker.rank) for worker in ranks(cluster)] == [("decode-0", 0), ("decode-0", 1)]
    assert len({process.ppid() for process in processes}) == 2
    listening = {one.laddr.ip for p in processes for one in p.net_connections() if one.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


async def test_one_stream_wakes_the_other_rank_and_agrees_with_one_plain_engine(cluster, plain):
    one = job(300, 4)
    answer, (expected,) = await cluster.answer(*one), plain.answers([one])
    assert answer.tokens == expected.tokens
    assert np.abs(answer.logits - expected.logits).mean() < 0.1 * expected.logits.std()


def test_every_rank_logs_json(cluster):
    folder = Path(re.search(r'logs are in ([^"]+)', cluster.log())[1])
    lines = (folder / "prefill-0.log").read_text().splitlines()
    records = [json.loads(line) for line in lines if line.startswith("{")]
    assert {record["member"] for record in records} == {"prefill-0"}
    assert len({record["process"] for record in records}) == 3  # The engine and its two ranks.
    assert all(json.loads(line)["member"] == "supervisor" for line in cluster.log().splitlines())


def test_the_doctor_finds_every_move_sound(cluster):
    findings = cluster.client.examine(600).findings
    assert {finding.move for finding in findings} == {"hand-off", "retraction", "migration"}
    assert not doctor.problems(findings, tolerance=0.25, allow_tcp=False)


async def test_retractions_on_both_ranks_change_no_byte_and_no_logit(cluster):
    jobs = outgrowing(seed=0, max_tokens=300)
    await cluster.forget_long_answers()
    with cluster.counting() as counts, cluster.tap.recording() as records:
        together = await cluster.answers(jobs)
    compared = compare_bytes(records)
    assert counts["retractions"] and compared["restored"] and not compared["different"]
    assert len({record["pid"] for record in records if record["event"] == "handed off"}) == 2
    assert together[0] == await cluster.answer(*jobs[0])


async def test_an_idle_ranks_death_replaces_the_whole_group_and_loses_no_token(cluster):
    old = [worker.pid for worker in ranks(cluster)]

    async def kill_the_idle_rank():
        os.kill(min(ranks(cluster), key=lambda worker: worker.running).pid, signal.SIGKILL)

    answer, expected = await disturbed(cluster, kill_the_idle_rank)
    assert len(answer.tokens) == 120 and answer.tokens[:6] == expected.tokens[:6]
    assert all(map(has_ended, old))
    await eventually(lambda: cluster.states("decode") == {"decode-2": "ready", "decode-3": "ready"})


async def test_a_rank_that_is_told_to_stop_keeps_its_experts_for_the_others(cluster):
    old = [worker.pid for worker in ranks(cluster)]

    async def stop_the_idle_rank():
        os.kill(min(ranks(cluster), key=lambda worker: worker.running).pid, signal.SIGTERM)

    before = cluster.metrics()["recomputed_tokens"]
    answer, expected = await disturbed(cluster, stop_the_idle_rank)
    assert answer == expected and cluster.metrics()["recomputed_tokens"] == before
    await eventually(lambda: all(map(has_ended, old)))
