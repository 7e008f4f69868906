"""`ray job submit`, `logs` and `stop`, with real engines of a model cut to four layers.

Ray's job server looks for cloud metadata addresses, so it runs in a network namespace that has only loopback.
"""

import asyncio
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import yaml

RAY = str(Path(sys.executable).with_name("ray"))
POOL = {"pool_bytes": "128MiB", "engine": {"max_model_len": 4096, "max_logprobs": -1}}
CONFIG = {
    "layers": 4,
    "prefill": POOL,
    "decode": POOL,
    "router": {"drain_s": 120},
    "health": {"suspect_s": 60},
}


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="it needs root and iproute2")
def test_a_job_serves_scales_under_load_and_drains_when_stopped():
    apart = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    support = {"PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    result = subprocess.run(
        [*apart, sys.executable, __file__], env=os.environ | support, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def ray(*arguments):
    result = subprocess.run([RAY, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


def actors():
    titles = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return [title for title in titles if title.startswith(("ray::Server", "ray::_Teardown", "ray::Job"))]


async def serve_and_stop(folder):
    from running import SEEDED, Cluster, eventually, job, wait_for

    def ready():
        time.sleep(5)
        log = ray("job", "logs", "baton")
        assert "error:" not in log, log
        return re.search(r"ready grpc=([\d.:]+) http=([\d.:]+)", log)

    cluster = Cluster(None, *wait_for(ready, 180).groups(), folder)
    jobs = [job(100, 150, SEEDED, seed) for seed in range(4)]
    expected = await cluster.answers(jobs)

    cluster.client.scale("decode", 2)
    while list(cluster.states("decode").values()) != ["ready"] * 2:
        assert await cluster.answers(jobs[:1]) == expected[:1]
    answers = asyncio.ensure_future(cluster.answers(jobs))
    await eventually(lambda: [worker.running for worker in cluster.workers("decode")] == [2, 2])
    cluster.client.scale("decode", 1)
    assert await answers == expected
    assert cluster.metrics()["migrations"] and not cluster.metrics()["recomputed_tokens"]

    seen = []
    answer = asyncio.create_task(cluster.answer(*job(10, 400), on_token=seen.append))
    await eventually(lambda: seen)
    assert len(actors()) >= 4
    await asyncio.to_thread(ray, "job", "stop", "baton")
    assert not answer.done() and len((await answer).tokens) == 400
    await eventually(lambda: not actors())


def in_the_namespace():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_TMPDIR=folder
        )
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        (config := Path(folder, "baton.yaml")).write_text(yaml.safe_dump(CONFIG))
        ray("start", "--head", "--disable-usage-stats", "--object-store-memory", str(80 << 20))
        baton = str(Path(sys.executable).with_name("baton"))
        ray("job", "submit", "--no-wait", "--submission-id", "baton", "--", baton, "up", str(config))
        asyncio.run(serve_and_stop(folder))


if __name__ == "__main__":
    in_the_namespace()
