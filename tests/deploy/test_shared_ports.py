"""Routers on one pair of ports, with keys and without Redis. The tests share a cluster and run in order."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import light
import pytest
import yaml
from running import BATON, has_ended, running, wait_for

from baton import BatonError, Client
from baton.config import RouterConfig
from router import ports

ADMIN, ALICE, BOB = (f"{name}-0123456789abcdef" for name in ("admin", "alice", "bob"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    tenants = {"alice": {"keys": ALICE}, "bob": {"keys": BOB, "tokens_per_minute": 1}}
    (folder / "keys.yaml").write_text(yaml.safe_dump({"admin_keys": ADMIN, "tenants": tenants}))
    router = {"replicas": 2, "share_ports": True}
    config = {"model": str(folder), "router": router, "access": {"keys_file": "keys.yaml"}}
    with running(folder, config, command=light.COMMAND) as cluster:
        yield cluster


def status(cluster):
    with Client(cluster.grpc, api_key=ADMIN) as client:
        return client.status()


def ready(cluster):
    return {router.pid for router in status(cluster).routers if router.state == "ready"}


def over_grpc(cluster, key=ALICE):
    """The router that answers a new connection."""
    with Client(cluster.grpc, api_key=key) as client:
        (response,) = client.generate([1, 2, 3])
    return int(response.text.split()[0])


def over_http(cluster, path="/v1/models", key=ALICE):
    headers = {"authorization": f"Bearer {key}", "connection": "close"}
    return cluster.http.get(path, headers=headers).raise_for_status().text


def answering(cluster):
    pids = {over_grpc(cluster) for _ in range(25)}
    assert {int(over_http(cluster).split()[0]) for _ in range(25)} == pids
    return pids


def test_connections_go_to_every_router(cluster):
    assert wait_for(lambda: len(ready(cluster)) == 2) and answering(cluster) == ready(cluster)
    assert {router.grpc_address for router in status(cluster).routers} == {cluster.grpc}


def test_another_cluster_cannot_join_the_ports(cluster):
    with pytest.raises(OSError, match=r"router\.grpc_port: cannot listen"):
        ports.unused(RouterConfig(grpc_port=int(cluster.grpc.rpartition(":")[2]), share_ports=True))


def test_a_draining_router_finishes_its_stream_and_leaves_new_ones_to_the_other(cluster):
    (hold := cluster.folder / "hold").touch()
    with Client(cluster.grpc, api_key=ALICE) as client:
        pid = int(next(stream := client.generate("hold")).text.split()[0])
        (other,) = ready(cluster) - {pid}
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: "it was sent SIGTERM" in cluster.log())
        wait_for(lambda: ready(cluster) == {other})
        assert answering(cluster) == {other} and not has_ended(pid)
        hold.unlink()
        assert list(stream) == []
    wait_for(lambda: over_grpc(cluster) != other)  # Every call meanwhile is served.
    assert has_ended(pid)


def test_quotas_and_usage_are_shared_and_outlive_their_router(cluster):
    def is_known():
        line = 'baton_tenant_completion_tokens_total{tenant="bob"} 3.0'
        return all(line in over_http(cluster, "/metrics", ADMIN) for _ in range(25))

    def is_replaced():
        with suppress(BatonError):  # The killed router's socket takes connections for a moment yet.
            return len(ready(cluster) - {pid}) == 2

    pid = over_grpc(cluster, BOB)
    wait_for(is_known)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: has_ended(pid))
    wait_for(is_replaced)
    assert is_known()
    for _ in range(25):
        with pytest.raises(BatonError, match="1 tokens a minute"):
            over_grpc(cluster, BOB)


def test_orders_need_no_redis(cluster):
    with Client(cluster.grpc, api_key=ADMIN) as client:
        client.scale("decode", 2)
    wait_for(lambda: [worker.state for worker in status(cluster).workers] == ["ready"] * 3)


def test_no_log_has_a_key(cluster):
    with pytest.raises(httpx.HTTPStatusError):
        over_http(cluster, key="mistyped-0123456789abcdef")
    logs = Path(cluster.log().partition("logs are in ")[2].split()[0]).parent
    files = [cluster.folder / "stderr", *(path for path in logs.rglob("*") if path.is_file())]
    assert len(files) > 10 and not [path for path in files if b"-0123456789abcdef" in path.read_bytes()]


def test_without_a_supervisor_down_needs_the_admin_key(cluster):
    def down(key):
        command, environment = (
            [BATON, "down", "--address", cluster.grpc],
            {**os.environ, "BATON_API_KEY": key},
        )
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)

    routers = ready(cluster)
    cluster.kill_supervisor()
    try:
        assert "needs an admin key" in down(ALICE).stderr and over_grpc(cluster) in routers
    finally:
        assert down(ADMIN).returncode == 0
    assert all(map(has_ended, routers))
