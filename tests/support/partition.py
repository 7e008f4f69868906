"""Cuts the network between two hosts under a running stream. Needs root, iproute2 and util-linux.

    uv run python tests/support/partition.py

The hosts are network namespaces of its own, joined by a veth pair and to nothing else. The second also has
its own process ids, so that it cannot map the first one's store, and cache bytes cross the link over TCP.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from running import LOGITS, SEEDED, eventually, job, running
from services import RayCluster

NEAR, FAR = "10.99.0.1", "10.99.0.2"
ENVIRONMENT = {
    "BATON_PLATFORM": "cpu",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "link0",
}
POOL = {"pool_bytes": "128MiB", "engine": {"max_model_len": 4096, **LOGITS}}
CONFIG = {"prefill": POOL, "decode": {**POOL, "replicas": 2}, "store": {"bytes": "128MiB"}}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def link_bytes():
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if "link0" in line]
    return sum(int(line.split(":")[1].split()[column]) for column in (0, 8))


async def check(cluster):
    jobs = [job(230, 300, SEEDED, seed) for seed in range(2)]
    expected = await cluster.answers(jobs)
    print(f"undisturbed: {link_bytes() / 1e6:.0f} MB crossed the link")
    for _ in range(2):  # The second time shows that the far host is of use again.
        times = [[] for _ in jobs]
        with cluster.counting() as counts:
            answers = asyncio.gather(
                *(
                    cluster.answer(*one, on_token=lambda _, to=to: to.append(time.monotonic()))
                    for one, to in zip(jobs, times, strict=True)
                )
            )
            await eventually(lambda times=times: all(len(each) > 80 for each in times))
            assert [worker.running for worker in cluster.workers("decode")] == [1, 1]
            ip("link set link0 down")
            await asyncio.sleep(13)
            print("partitioned:", cluster.states("decode"))
            ip("link set link0 up")
            assert await answers == expected
            await eventually(lambda: set(cluster.states("decode").values()) == {"ready"}, 180)
        pause_s = max(b - a for each in times for a, b in pairwise(each))
        print(f"exact; the longest pause was {pause_s:.1f} s; healed:", cluster.states("decode"))
        print({name: counts[name] for name in ("recoveries", "recomputed_tokens")})
        assert 0 < counts["recomputed_tokens"] < 256  # From its checkpoint, or then from the kept prefix.


def on_the_near_host(far):
    with RayCluster(ENVIRONMENT, node_ip_address=NEAR) as ray, tempfile.TemporaryDirectory() as folder:
        apart = ["ip", "netns", "exec", far, "unshare", "--pid", "--fork", "--mount-proc"]
        ray.add_node(prefix=apart, node_ip_address=FAR)
        with running(Path(folder), CONFIG, environment=ray.environment) as cluster:
            print(cluster.log())
            asyncio.run(check(cluster))


def main():
    near, far = f"baton-near-{os.getpid()}", f"baton-far-{os.getpid()}"
    with ExitStack() as cleanup:
        for host in (near, far):
            ip(f"netns add {host}")
            cleanup.callback(ip, f"netns delete {host}")
        ip(f"-n {near} link add link0 type veth peer name link0 netns {far}")
        for host, address in ((near, NEAR), (far, FAR)):
            for step in (f"address add {address}/24 dev link0", "link set lo up", "link set link0 up"):
                ip(f"-n {host} {step}")
        return subprocess.call(["ip", "netns", "exec", near, sys.executable, "-u", __file__, far])


if __name__ == "__main__":
    sys.exit(on_the_near_host(sys.argv[1]) if sys.argv[1:] else main())
