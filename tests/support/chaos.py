"""Kills, freezes and drains a cluster's members at random under load, and checks every answer.

    uv run python tests/support/chaos.py --faults 30

That starts a tiny-v4 cluster and a Redis server of its own. No other process is ever signalled.
"""

import argparse
import asyncio
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import grpc
from running import GREEDY, SEEDED, eventually, job, running
from services import RedisServer

from baton import AsyncClient, BatonError

FAULTS = [
    *((verb, kind) for kind in ("decode", "prefill", "router") for verb in ("kill", "freeze", "drain")),
    ("kill", "redis"),
    ("freeze", "redis"),
    ("kill", "store"),
]
# Most pass a checkpoint. Those without log-probabilities can be adopted with tokens in flight.
JOBS = [
    job(230, 120, {**GREEDY, "logprobs": 5}),
    job(490, 80, {**SEEDED, "logprobs": 5}),
    job(40, 100, {**SEEDED, "logprobs": 5, "repetition_penalty": 1.2}),
    job(250, 100, SEEDED),
]
STREAMS = 4


def digest(responses):
    """Tokens, text and log-probabilities, which are equal bit for bit on the CPU."""
    return (
        [token for response in responses for token in response.token_ids],
        "".join(response.text for response in responses),
        [dict(row.top) for response in responses for row in response.logprobs],
    )


class Chaos:
    def __init__(self, cluster, redis, seed, longest_freeze_s=14, say=print):
        self.cluster, self.redis, self.say = cluster, redis, say
        self.random, self.longest_freeze_s = random.Random(seed), longest_freeze_s
        self.addresses = [router.grpc_address for router in cluster.client.status().routers]
        self.counts, self.longest_pause_s = Counter(), 0
        self.flowing = asyncio.Event()

    async def run(self, faults):
        """`faults` is a list of pairs from FAULTS. Returns the counts, with those of "lost" and "changed"."""
        async with AsyncClient(self.addresses) as self.client:
            expected = await asyncio.gather(*(self._answer(self.client, one) for one in JOBS))
            self.longest_pause_s, ending = 0, asyncio.Event()
            load = asyncio.gather(*(self._load(number, expected, ending) for number in range(STREAMS)))
            try:
                for verb, kind in faults:
                    await asyncio.sleep(self.random.uniform(1, 4))
                    self.flowing.clear()  # A fault proves nothing while no stream runs.
                    await asyncio.wait_for(self.flowing.wait(), 300)
                    await self._inject(verb, kind)
            finally:
                ending.set()
                await load
        return self.counts

    async def _answer(self, client, one):
        responses, last_s = [], None
        try:
            async for response in client.generate(one[0], timeout=600, **one[1]):
                responses.append(response)
                self.flowing.set()
                self.longest_pause_s = max(
                    self.longest_pause_s, time.monotonic() - (last_s or time.monotonic())
                )
                last_s = time.monotonic()
        except BatonError as error:
            refused = (
                "worker is alive" in error.message
                or "starting" in error.message
                or "stopping" in error.message
            )
            if responses or error.code != grpc.StatusCode.UNAVAILABLE or not refused:
                raise
            return None
        return digest(responses)

    async def _load(self, number, expected, ending):
        turn = number % len(self.addresses)
        async with AsyncClient(self.addresses[turn:] + self.addresses[:turn]) as client:
            while not ending.is_set():
                number = (number + 1) % len(JOBS)
                try:
                    answer = await self._answer(client, JOBS[number])
                except BatonError as error:
                    self.say(f"lost a stream: {error}")
                    self.counts["lost"] += 1
                    answer = None
                if answer is None:
                    await asyncio.sleep(1)
                else:
                    self.counts["exact" if answer == expected[number] else "changed"] += 1

    async def _victim(self, kind):
        """The busiest, once another of its kind is there to take over. A store has none."""
        deadline = time.monotonic() + 600
        while True:
            with suppress(BatonError):
                status = await self.client.status()
                members = [
                    m for m in (*status.workers, *status.routers, *status.stores) if m.id.startswith(kind)
                ]
                ready = [member for member in members if member.state == "ready"]
                if len(ready) == len(members) > 0:
                    self.random.shuffle(ready)
                    return max(ready, key=lambda member: getattr(member, "running", 0))
            assert time.monotonic() < deadline, f"the {kind} members have not come back"
            await asyncio.sleep(0.2)

    async def _inject(self, verb, kind):
        victim = None if kind == "redis" else await self._victim(kind)
        pid = victim.pid if victim else self.redis.process.pid
        self.counts[f"{verb} {kind}"] += 1
        self.say(f"{verb} {victim.id if victim else kind}; {self.counts['exact']} exact so far")
        if verb == "freeze":
            os.kill(pid, signal.SIGSTOP)
            await asyncio.sleep(self.random.uniform(1, self.longest_freeze_s))
            os.kill(pid, signal.SIGCONT)
        elif not victim:
            self.redis.kill()
            await asyncio.sleep(self.random.uniform(0, 3))
            self.redis.start()
        elif verb == "drain" and kind != "router" and self.random.random() < 0.5:
            await self.client.drain(victim.id)
        else:
            os.kill(pid, signal.SIGKILL if verb == "kill" else signal.SIGTERM)
        if victim and verb != "freeze":  # So that the next fault does not take it for a sound one.
            await eventually(
                lambda: all(self.cluster.states(kind, at).get(victim.id) != "ready" for at in self.addresses),
                300,
            )


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    # Each kind of fault comes once before any comes again.
    faults = [
        fault for _ in range(0, arguments.faults, len(FAULTS)) for fault in rng.sample(FAULTS, len(FAULTS))
    ]
    os.environ.update(BATON_PLATFORM="cpu")
    os.environ.pop("RAY_ADDRESS", None)
    pool = {
        "replicas": 2,
        "pool_bytes": "128MiB",
        "engine": {"max_model_len": 4096, "async_scheduling": True},
    }
    with RedisServer() as redis, tempfile.TemporaryDirectory() as folder:
        config = {"prefill": pool, "decode": pool, "router": {"replicas": 2}, "redis": {"url": redis.url}}
        with running(Path(folder), config) as cluster:
            print(cluster.log(), flush=True)
            chaos = Chaos(cluster, redis, arguments.seed, say=lambda line: print(line, flush=True))
            counts = await chaos.run(faults[: arguments.faults])
            print(f"{counts['exact']} streams exact, {counts['lost']} lost, {counts['changed']} changed")
            print(f"the longest pause was {chaos.longest_pause_s:.1f} s")
            await eventually(lambda: set(cluster.states("router").values()) == {"ready"}, 300)
            await eventually(cluster.is_idle, 60)
    return int(bool(counts["lost"] or counts["changed"]))


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
