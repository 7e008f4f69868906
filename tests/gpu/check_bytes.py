"""Compares moved bytes with their source in a running GPU cluster of the benchmark's `gpu` profile.

The cluster must have two decoders and `tap` loaded; docs/benchmarks.md has the command.
"""

import asyncio
import os
import random

from running import Cluster, eventually
from tapping import TapControl, compare_bytes, compare_offered

from baton import AsyncClient


async def main():
    cluster = Cluster(None, os.environ["BATON_GRPC"], os.environ["BATON_HTTP"], os.environ["BATON_TAP"])
    async with AsyncClient(cluster.grpc) as client:

        async def generate(length, max_tokens):
            prompt = random.choices(range(20, 1000), k=length)
            stream = client.generate(prompt, max_tokens=max_tokens, ignore_eos=True, temperature=0)
            assert sum([len(response.token_ids) async for response in stream]) == max_tokens

        with cluster.tap.recording() as records:
            for length in (1000, 8191, 32000):
                await generate(length, 3)
        print("hand-offs:", dict(compared := compare_bytes(records)))
        assert compared["handed off"] and not compared["different"]

        cluster.tap.damage("unnoticed", 0)
        with cluster.tap.recording() as records:
            await generate(1000, 3)
        print("control, one block zeroed after its check:", dict(compared := compare_bytes(records)))
        assert compared["different"] == 1

        with cluster.counting() as counts:
            for group in range(5):
                cluster.tap.damage("transit", group)
                await generate(1000, 3)
        print("one bit flipped in each cache group:", counts["damaged_moves"], "moves refused and retried")
        assert counts["damaged_moves"] == 5

        # The router has seen only short answers, so it admits more of these than will fit.
        before = cluster.metrics()
        load = [asyncio.create_task(generate(2000, 2000)) for _ in range(64 * len(cluster.workers("decode")))]
        await eventually(lambda: cluster.metrics()["retractions"] > before["retractions"], timeout_s=90)
        with cluster.tap.recording() as records:
            enough = cluster.metrics()["retractions"] + 12
            await eventually(lambda: cluster.metrics()["retractions"] > enough, timeout_s=40)
        counts = cluster.metrics() - before
        for stream in load:
            stream.cancel()
        await asyncio.wait(load)
        print("restores:", dict(compared := compare_offered(records)))
        assert compared["restored"] and not compared["different"]
        print({name: counts[name] for name in ("recomputed_tokens", "draft_tokens", "accepted_draft_tokens")})
        assert not counts["recomputed_tokens"]
        await eventually(cluster.is_idle, timeout_s=120)  # The prefill worker may be compiling a kernel.

        before = cluster.metrics()
        load = [asyncio.create_task(generate(2000 + 85 * number, 1000)) for number in range(4)]
        await eventually(lambda: sum(worker.running for worker in cluster.workers("decode")) == len(load))
        with cluster.tap.recording() as records:
            await client.drain(max(cluster.workers("decode"), key=lambda worker: worker.running).id)
            await asyncio.gather(*load)
        counts = cluster.metrics() - before
        print(counts["migrations"], "migrations:", dict(compared := compare_offered(records)))
        assert counts["migrations"] and compared and not compared["different"]
        assert not counts["recomputed_tokens"]


if __name__ == "__main__":
    with TapControl(os.environ["BATON_TAP"]).switch("poison"):
        asyncio.run(main())
