"""`baton up` on real Ray and Redis, with light servers. The tests that share a cluster run in order."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import grpc
import light
import psutil
import pytest
from running import BATON, has_ended, running, start, wait_for
from services import RayCluster, RedisServer

from baton import BatonError
from deploy.folder import Folder

PASSWORD = "open-sesame"


def settings(folder, **more):
    return {"model": str(folder), "health": {"kill_s": 4}, **more}


def baton(cluster, *arguments):
    command = [BATON, *arguments, "--address", cluster.grpc]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def calls(cluster, worker):
    return (cluster.folder / f"{worker}.calls").read_text().splitlines()


def pids(cluster):
    return {name: member.pid for name, member in cluster.members().items()}


def wait_for_ready(cluster, *names):
    """Until these are all that the first router lists of their kind."""
    wait_for(lambda: cluster.states(names[0].partition("-")[0]) == dict.fromkeys(names, "ready"))


def refusal(folder, config, **options):
    with start(folder, config, command=light.COMMAND, **options) as process:
        try:
            assert process.stdout.readline() == "" and process.wait() == 1
        finally:
            process.kill()
    return (folder / "stderr").read_text().rpartition("error: ")[2]


@contextmanager
def cue(cluster, name):
    (cluster.folder / name).touch()
    try:
        yield
    finally:
        (cluster.folder / name).unlink()


class TestPrivateCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def redis():
        with RedisServer(PASSWORD) as server:
            yield server

    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(tmp_path_factory, redis):
        folder = tmp_path_factory.mktemp("private")
        config = settings(folder, router={"replicas": 2}, redis={"url": redis.url})
        careless = {"BATON_SECRET": "exported", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
        with running(folder, config, command=light.COMMAND, environment=careless) as cluster:
            cluster.config = config
            yield cluster

    def test_status_lists_every_process(self, cluster):
        wait_for_ready(cluster, "router-0", "router-1")
        status = json.loads(baton(cluster, "status", "--json").stdout)
        assert [worker["id"] for worker in status["workers"]] == ["prefill-0", "decode-0"]
        assert status["routers"][0]["grpc_address"] == cluster.grpc
        assert calls(cluster, "prefill-0") == [f"use_stores {status['stores'][0]['address']} None"]
        assert cluster.states("decode", status["routers"][1]["grpc_address"]) == {"decode-0": "ready"}

    def test_only_its_user_can_read_the_token(self, cluster):
        folder = Folder.serving(cluster.grpc)
        assert folder.token.stat().st_mode & 0o077 == folder.path.stat().st_mode & 0o077 == 0

    def test_a_dead_worker_is_listed_until_a_replacement_starts(self, cluster):
        with cue(cluster, "broken"):
            os.kill(pids(cluster)["decode-0"], signal.SIGKILL)
            wait_for(lambda: cluster.states("decode") == {"decode-0": "dead", "decode-1": "starting"})
            wait_for(lambda: "decode-1 failed to start: the weights are missing" in cluster.log())
        wait_for_ready(cluster, "decode-2")

    def test_the_frozen_and_the_stalled_are_killed_and_replaced(self, cluster):
        before = cluster.members()
        for name in ("decode-2", "store-0", "router-1"):
            os.kill(before[name].pid, signal.SIGSTOP)
        (cluster.folder / "prefill-0.stalled").touch()
        wait_for_ready(cluster, "prefill-1")
        wait_for_ready(cluster, "decode-3")
        wait_for_ready(cluster, "store-1")
        wait_for(lambda: list(cluster.states("router").values()) == ["ready", "ready"])
        wait_for(lambda: all(has_ended(before[name].pid) for name in before if name != "router-0"))
        after = cluster.members()
        (router,) = [after[name] for name in after if name.startswith("router") and name != "router-0"]
        assert router.grpc_address == before["router-1"].grpc_address
        assert calls(cluster, "prefill-1")[-1] == f"use_stores {after['store-1'].address} None"
        assert len({path.read_bytes() for path in cluster.folder.glob("*.key")}) == 1

    def test_a_pools_only_worker_drains_after_its_replacement_has_started(self, cluster):
        assert baton(cluster, "drain", "decode-3").returncode == 0
        wait_for_ready(cluster, "decode-4")
        assert calls(cluster, "decode-3")[-2:] == ["drain 30", "close"]
        assert cluster.log().index("decode-4 has started") < cluster.log().index("draining decode-3")

    def test_sigterm_drains_a_worker(self, cluster):
        os.kill(pids(cluster)["prefill-1"], signal.SIGTERM)
        wait_for_ready(cluster, "prefill-2")
        assert calls(cluster, "prefill-1")[-2:] == ["drain 30", "close"]
        assert "prefill-1 has stopped" in cluster.log()

    def test_sigterm_drains_a_router(self, cluster):
        pid = pids(cluster)["router-0"]
        with cue(cluster, "streaming"):
            os.kill(pid, signal.SIGTERM)
            wait_for(lambda: cluster.states("router")["router-0"] == "draining")
            assert cluster.http.get("/health").status_code == 503
        wait_for(lambda: has_ended(pid) and list(cluster.states("router").values()) == ["ready", "ready"])
        assert (cluster.folder / f"{pid}.resumable").read_text() == "True"

    @pytest.mark.parametrize(
        ("arguments", "expected"),
        [(["drain", "decode-0"], "no worker 'decode-0'"), (["scale", "router", "2"], "prefill or decode")],
    )
    def test_a_bad_order_is_refused(self, cluster, arguments, expected):
        result = baton(cluster, *arguments)
        assert result.returncode == 1 and expected in result.stderr

    def test_without_redis_only_orders_fail(self, cluster, redis):
        redis.kill()
        with pytest.raises(BatonError, match="cannot use Redis") as failure:
            cluster.client.scale("decode", 2)
        assert failure.value.code == grpc.StatusCode.FAILED_PRECONDITION
        os.kill(pids(cluster)["decode-4"], signal.SIGKILL)
        wait_for_ready(cluster, "decode-5")
        redis.start()
        assert baton(cluster, "scale", "decode", "2").returncode == 0
        wait_for_ready(cluster, "decode-5", "decode-6")
        logs = Path(cluster.log().partition("logs are in ")[2].split()[0])
        printed = cluster.log() + str(failure.value) + "".join(log.read_text() for log in logs.iterdir())
        assert "without the registry" in printed and PASSWORD not in printed

    def test_rays_head_is_restarted_and_nothing_else(self, cluster):
        before = pids(cluster)
        cluster.ray_head().kill()
        os.kill(before.pop("decode-6"), signal.SIGKILL)
        wait_for_ready(cluster, "decode-5", "decode-7")
        assert before.items() < pids(cluster).items()

    def test_a_second_supervisor_is_refused(self, cluster):
        assert "has a supervisor already" in refusal(cluster.folder, cluster.config)

    def test_a_new_supervisor_adopts_what_is_alive_if_its_file_agrees(self, cluster):
        before = pids(cluster)
        cluster.kill_supervisor()
        os.kill(before.pop("decode-7"), signal.SIGKILL)
        assert "differs in store.bytes\n" in refusal(
            cluster.folder, {**cluster.config, "store": {"bytes": 1}}
        )
        assert cluster.adopt()[0] == cluster.grpc
        wait_for_ready(cluster, "decode-5", "decode-8")
        assert before.items() < pids(cluster).items()

    def test_workers_from_before_and_after_have_one_secret_and_no_pickle(self, cluster):
        (settings,) = {path.read_text() for path in cluster.folder.glob("*.settings")}
        secret, pickle, niceness = settings.split()
        assert (len(secret), pickle, int(niceness)) == (64, "0", os.nice(0))
        logs = Path(cluster.log().partition("logs are in ")[2].split()[0]).parent
        printed = b"".join(path.read_bytes() for path in logs.rglob("*") if path.is_file())
        for hidden in (secret, Folder.serving(cluster.grpc).token.read_text()):
            assert hidden.encode() not in printed and hidden not in cluster.log()

    def test_rays_head_takes_only_its_token(self, cluster):
        folder = Folder.serving(cluster.grpc)
        with grpc.insecure_channel(
            folder.ray_address.read_text(), [("grpc.enable_http_proxy", 0)]
        ) as channel:
            ask = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")
            assert ask(b"", metadata=[("authorization", f"Bearer {folder.token.read_text()}")])
            assert ask.future(b"").code() == grpc.StatusCode.UNAUTHENTICATED

    @pytest.mark.slow
    def test_another_files_cluster_runs_beside_it_and_ends_with_no_router_to_ask(self, cluster, tmp_path):
        decoders = cluster.states("decode")
        with running(tmp_path, settings(tmp_path), command=light.COMMAND) as other:
            processes = other.processes()
            router = pids(other)["router-0"]
            other.kill_supervisor()
            os.kill(router, signal.SIGKILL)
            assert baton(other, "down").returncode == 0
            wait_for(lambda: all(map(has_ended, processes)), 2)
        wait_for_ready(cluster, *decoders)

    def test_down_drains_and_stops_everything_without_a_supervisor_or_redis(self, cluster, redis):
        processes, members = cluster.processes(), pids(cluster)
        cluster.kill_supervisor()
        redis.kill()
        assert baton(cluster, "down").returncode == 0
        wait_for(lambda: all(map(has_ended, processes)), 2)
        assert calls(cluster, "decode-5")[-1] == "close"
        routers = [pid for name, pid in members.items() if name.startswith("router")]
        assert [(cluster.folder / f"{pid}.resumable").read_text() for pid in routers] == ["False", "False"]


@pytest.mark.slow
class TestJoinedCluster:
    """Three nodes, whose head keeps its state in a Redis of its own and runs no worker."""

    @pytest.fixture(scope="class")
    @staticmethod
    def ray():
        quick = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
        with RedisServer() as redis, RayCluster({"RAY_REDIS_ADDRESS": redis.url, **quick}, num_cpus=0) as ray:
            ray.add_node()
            ray.add_node()
            yield ray

    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(tmp_path_factory, ray):
        folder = tmp_path_factory.mktemp("joined")
        with running(
            folder, {"model": str(folder)}, command=light.COMMAND, environment=ray.environment
        ) as cluster:
            yield cluster

    @staticmethod
    def node_of(ray, pid):
        ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(node for node in ray.nodes if node.process.pid in ancestors)

    def test_each_worker_has_its_nodes_store_and_the_others(self, cluster, ray):
        members = cluster.members()
        stores = {self.node_of(ray, m.pid): m.address for name, m in members.items() if "store" in name}
        for worker in ("prefill-0", "decode-0"):
            local = stores[self.node_of(ray, members[worker].pid)]
            (backup,) = set(stores.values()) - {local}
            assert calls(cluster, worker)[-1] == f"use_stores {local} {backup}"

    def test_a_second_supervisor_is_refused_and_a_successor_adopts(self, cluster, ray):
        before = pids(cluster)
        message = refusal(cluster.folder, {"model": str(cluster.folder)}, environment=ray.environment)
        assert f"has a supervisor already: process {cluster.process.pid}" in message
        cluster.kill_supervisor()
        cluster.adopt()
        assert pids(cluster) == before

    def test_the_head_dies_and_comes_back(self, cluster, ray):
        before = pids(cluster)
        ray.nodes[0].order("kill-head")
        wait_for(lambda: "no supervisor" in baton(cluster, "scale", "decode", "1").stderr)
        assert pids(cluster) == before
        ray.nodes[0].order("restart-head")
        wait_for(lambda: baton(cluster, "scale", "decode", "1").returncode == 0)
        assert pids(cluster) == before

    def test_a_draining_node_is_emptied(self, cluster, ray):
        self.node_of(ray, pids(cluster)["decode-0"]).order("drain")
        wait_for_ready(cluster, "decode-1")
        assert calls(cluster, "decode-0")[-2:] == ["drain 30", "close"]
        wait_for(
            lambda: len(cluster.states("store")) == 1 and calls(cluster, "prefill-0")[-1].endswith("None")
        )

    def test_a_lost_nodes_workers_end_and_start_elsewhere(self, cluster, ray):
        worker = psutil.Process(pids(cluster)["decode-1"])
        worker.parent().kill()  # The node's raylet.
        wait_for(lambda: has_ended(worker), 10)
        wait_for(
            lambda: (
                {"prefill-0", "decode-1"}.isdisjoint(members := cluster.members())
                and all(m.state == "ready" for m in members.values())
            )
        )
        assert {self.node_of(ray, pid) for pid in pids(cluster).values()} == {ray.nodes[0]}

    def test_down_stops_everything_without_a_supervisor(self, cluster):
        members = pids(cluster).values()
        cluster.kill_supervisor()
        assert baton(cluster, "down").returncode == 0
        wait_for(lambda: all(map(has_ended, members)), 20)


@pytest.mark.slow
def test_a_supervisor_killed_before_it_serves_leaves_nothing(tmp_path):
    with start(tmp_path, settings(tmp_path), command=light.COMMAND) as process:
        wait_for(lambda: "logs are in" in (tmp_path / "stderr").read_text())
        processes = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_for(lambda: all(map(has_ended, processes)), 10)


@pytest.mark.slow
def test_an_unreachable_redis_is_named_at_the_start(tmp_path):
    message = refusal(tmp_path, settings(tmp_path, redis={"url": RedisServer(PASSWORD).url}))
    assert message.startswith("redis.url: cannot use Redis") and PASSWORD not in message


@pytest.mark.slow
def test_a_start_that_hangs_names_the_rank_the_phase_and_its_setting(tmp_path):
    (tmp_path / "decode-1.hangs").touch()
    decode = {"engine": {"data_parallel_size": 2}, "env": {"FLAVOUR": 7}}
    config = {"model": str(tmp_path), "decode": decode, "kernel_cache": "kernels", "health": {"load_s": 3}}
    message = refusal(tmp_path, config)
    assert message.startswith("decode-1 (rank 1 of its group) failed to start: it was still loading weights")
    assert "after 3 s (health.load_s)" in message
    first, second = ((tmp_path / f"decode-{rank}.place").read_text().split() for rank in range(2))
    assert first == ["0", second[1], "7", str(tmp_path / "kernels" / "triton")] and second[0] == "1"
