"""A real `baton up`, and the means to look at it from outside."""

import asyncio
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families
from tapping import TapControl

from baton import AsyncClient, BatonError, Client
from router.forecast import HISTORY

BATON = str(Path(sys.executable).with_name("baton"))
# Whole logits instead of the likeliest few.
LOGITS = {"max_logprobs": -1, "logprobs_mode": "raw_logits"}
TAPPED = {"max_model_len": 4096, "worker_extension_cls": "tap.Tap", **LOGITS}
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1.0, "seed": 7, "frequency_penalty": 0.5}


def prompt(length, seed=0):
    rng = random.Random(f"{length}/{seed}")
    return [rng.randrange(20, 1024) for _ in range(length)]


def job(length, max_tokens, sampling=GREEDY, seed=0):
    return prompt(length, seed), {"max_tokens": max_tokens, "ignore_eos": True, **sampling}


def outgrowing(seed, max_tokens=330):
    """Six streams that a 24 MiB pool admits together, and cannot hold from about their 260th token."""
    return [job(470 + 5 * number, max_tokens, (GREEDY, SEEDED)[number % 2], seed) for number in range(6)]


@dataclass
class Answer:
    tokens: list
    logits: np.ndarray
    cached_tokens: int = 0

    @classmethod
    def of(cls, responses):
        rows = [row.top for response in responses for row in response.logprobs]
        logits = np.array([[row[token] for token in range(len(row))] for row in rows], dtype=np.float32)
        tokens = [token for response in responses for token in response.token_ids]
        return cls(tokens, logits, responses[-1].usage.cached_tokens)

    def __eq__(self, other):
        """Bit for bit."""
        return self.tokens == other.tokens and np.array_equal(self.logits, other.logits)


class Cluster:
    def __init__(self, process, grpc, http, folder):
        self.process, self.grpc, self.tap = process, grpc, TapControl(folder)
        self.http = httpx.Client(base_url=f"http://{http}", trust_env=False, timeout=120)
        self.client = Client(grpc)
        self.folder = folder

    def log(self):
        """What every supervisor of this cluster has printed."""
        return (self.folder / "stderr").read_text()

    def kill_supervisor(self):
        self.process.kill()
        self.process.communicate()

    def adopt(self):
        """Runs `baton up` again, and returns the addresses in its ready line."""
        self.process = self.up()
        return ready_addresses(self.process, self.folder)

    def processes(self):
        """All that runs under the private Ray cluster's keeper."""
        found = []
        for keeper in self.keepers:
            with suppress(psutil.NoSuchProcess):
                found += [keeper, *keeper.children(recursive=True)]
        return found

    def ray_head(self):
        """The private Ray cluster's GCS."""
        (head,) = [p for keeper in self.keepers for p in keeper.children() if p.name() == "gcs_server"]
        return head

    def members(self, address=None):
        """Workers, routers and stores by id, as a router lists them. Empty if it does not answer."""
        try:
            with Client(address or self.grpc) as client:
                status = client.status()
        except BatonError:
            return {}
        return {member.id: member for member in (*status.workers, *status.routers, *status.stores)}

    def states(self, kind, address=None):
        return {name: member.state for name, member in self.members(address).items() if name.startswith(kind)}

    async def answer(self, tokens, sampling, on_token=None):
        responses = []
        async with AsyncClient(self.grpc) as client:
            async for response in client.generate(tokens, logprobs=-1, timeout=400, **sampling):
                responses.append(response)
                if on_token:
                    on_token(sum(len(r.token_ids) for r in responses))
        # This takes a second, in which the other streams must not pass for slow readers.
        return await asyncio.to_thread(Answer.of, responses)

    async def answers(self, jobs):
        return await asyncio.gather(*(self.answer(*one) for one in jobs))

    async def forget_long_answers(self):
        """Make the router expect short answers, so that it admits streams that will outgrow the pool."""
        async with AsyncClient(self.grpc) as client:

            async def one():
                return [response async for response in client.generate([5], max_tokens=1)]

            for _ in range(HISTORY // 32):
                await asyncio.gather(*(one() for _ in range(32)))

    def workers(self, role=None):
        return [worker for worker in self.client.status().workers if role in (None, worker.role)]

    def metrics(self):
        """By name without the prefix, summed over workers; "NAME/ROLE" for one pool."""
        values = Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                values[family.name.removeprefix("baton_")] += sample.value
                values[f"{family.name.removeprefix('baton_')}/{sample.labels.get('role')}"] += sample.value
        return values

    @contextmanager
    def counting(self):
        """Yields a counter that holds each metric's increase afterwards, once no block is in use."""
        self.wait_until_idle()
        before, increase = self.metrics(), Counter()
        yield increase
        self.wait_until_idle()
        increase.update(self.metrics())
        increase.subtract(before)

    def is_idle(self):
        busy = any(worker.used_blocks or worker.running for worker in self.workers())
        return not busy and not self.metrics()["streams"]

    def wait_until_idle(self):
        deadline = time.monotonic() + 30
        while not self.is_idle():
            assert time.monotonic() < deadline, f"blocks have leaked: {self.workers()}"
            time.sleep(0.02)


async def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not await asyncio.to_thread(condition):
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.01)


def wait_for(condition, timeout_s=60):
    """`eventually` without an event loop. Returns what the condition gave."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def has_ended(process):
    """For a pid or a `psutil.Process`. An orphan may stay a zombie."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start(folder, config, command=(BATON,), environment=None):
    config = {**config, "router": {"grpc_port": 0, "http_port": 0, **config.get("router", {})}}
    (folder / "baton.yaml").write_text(yaml.safe_dump(config))
    support = {"BATON_TAP": str(folder), "PYTHONPATH": str(Path(__file__).parent)}
    with (folder / "stderr").open("a") as stderr:
        return subprocess.Popen(
            [*command, "up", "baton.yaml"],
            cwd=folder,
            env={**os.environ, **support, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )


def ready_addresses(process, folder):
    ready = re.fullmatch(r"ready grpc=(\S+) http=(\S+)\n", process.stdout.readline())
    assert ready, (folder / "stderr").read_text()
    return ready.groups()


@contextmanager
def running(folder, config, **options):
    """`options` are those of `start`. On leaving, the cluster must stop cleanly and leave no process."""
    process, cluster = start(folder, config, **options), None
    try:
        cluster = Cluster(process, *ready_addresses(process, folder), folder)
        cluster.up = partial(start, folder, config, **options)
        cluster.keepers = psutil.Process(process.pid).children()
        yield cluster
    finally:
        descendants = cluster.processes() if cluster else []
        process = cluster.process if cluster else process
        unsupervised = cluster and process.poll() == -signal.SIGKILL
        if unsupervised:
            subprocess.run([BATON, "down", "--address", cluster.grpc], capture_output=True, timeout=90)
        process.terminate()
        process.communicate(timeout=90)
    assert unsupervised or process.returncode == 0, (folder / "stderr").read_text()
    wait_for(lambda: all(map(has_ended, descendants)), 10)
