"""What a cluster runs on: a Redis server, and the nodes of a Ray cluster that `baton up` joins.

As a program, this module is one such node. It never runs Ray's API server, and reports no usage.
"""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest


class RedisServer:
    """On a free loopback port. It saves nothing, so it comes back empty. `tls` is a certificate and key."""

    def __init__(self, password=None, tls=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = (
            f"{'rediss' if tls else 'redis'}://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        )
        self._options = {"bind": "127.0.0.1", "port": self.port, "save": "", "requirepass": password or ""}
        if tls:
            self._options |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            self._options["tls-cert-file"], self._options["tls-key-file"] = tls

    def start(self):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        options = [word for name, value in self._options.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        while True:
            assert self.process.poll() is None, "redis-server has not started"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


class RayNode:
    """`prefix` goes before its command, such as `ip netns exec NAME`. `parameters` are Ray's `RayParams`."""

    def __init__(self, environment, prefix=(), **parameters):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, __file__, json.dumps(parameters)],
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.gcs_address, self.id = self.process.stdout.readline().split()

    def order(self, word):
        """ "drain", or for the head "kill-head" and "restart-head". Returns when it is done."""
        print(word, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def kill(self):
        """Ends every process of the node at once."""
        if self.process.poll() is None:
            self.process.communicate()


class RayCluster:
    """Its first node is the head. Give `environment` to `running`, whose supervisor then joins there.

    For nodes off loopback, set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 and each `node_ip_address`. Ray then
    looks for a route to a public address, so keep every node, the head too, in a namespace that has none.
    """

    def __init__(self, environment=None, **head):
        self.environment = {
            "PYTHONPATH": str(Path(__file__).parent),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            **(environment or {}),
        }
        self.nodes = [RayNode(self.environment, **head)]
        self.environment["RAY_ADDRESS"] = self.nodes[0].gcs_address

    def add_node(self, **options):
        self.nodes.append(RayNode(self.environment, gcs_address=self.nodes[0].gcs_address, **options))
        return self.nodes[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            node.kill()


def _be_a_node(parameters):
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    from deploy import private_ray

    private_ray.adopt_orphans()
    try:
        node = private_ray.start_node(head="gcs_address" not in parameters, **parameters)
        print(node.gcs_address, node.node_id, flush=True)
        for word in map(str.strip, sys.stdin):
            if word == "drain":
                node.get_gcs_client().drain_node(node.node_id, DRAIN_NODE_REASON_PREEMPTION, "a test", 0)
            elif word == "kill-head":
                node.all_processes["gcs_server"][0].process.send_signal(signal.SIGKILL)
            elif word == "restart-head":
                private_ray.restart_head(node)
            print("done", flush=True)
    finally:
        private_ray.kill_descendants()


if __name__ == "__main__":
    _be_a_node(json.loads(sys.argv[1]))
