"""`baton up`, from joining Ray to leaving it."""

import asyncio
import atexit
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, aclosing, suppress
from datetime import UTC, datetime

import ray

from baton.config import Config, PoolConfig, RedisConfig
from baton.registry import RedisRegistry, RegistryError
from baton.rpc import join_address
from deploy import cluster, environment, gpus, lifeline, private_ray, record, teardown
from deploy.check import check
from deploy.errors import DeployError
from deploy.folder import Folder
from deploy.plan import Node, plan
from deploy.policy import Policy
from deploy.roster import Roster
from deploy.signals import StopRequest
from deploy.supervisor import Supervisor
from router import ports
from router.credentials import Credentials
from router.meter import Meter

_JOIN_TIMEOUT_S = 30


class _Progress:
    """Prints lines on stderr, each with the seconds since the start."""

    def __init__(self, log_format: str) -> None:
        self._start, self._is_json = time.monotonic(), log_format == "json"

    def __call__(self, message: str) -> None:
        line = f"[{time.monotonic() - self._start:5.1f} s] {message}"
        if self._is_json:
            now = datetime.now(UTC).isoformat()
            line = json.dumps({"level": "INFO", "message": message, "member": "supervisor", "timestamp": now})
        # A closed terminal or pipe is no reason to stop serving.
        with suppress(OSError):
            print(line, file=sys.stderr, flush=True)


def run(config: Config, name: str, folder: Folder | None, stop: StopRequest, checked: bool) -> None:
    """Starts or adopts the cluster, and supervises it until told to stop. `folder` is for a private Ray.

    A cluster that has never served ends with any failure. One that has served ends only on request.
    """
    say = _Progress(config.log_format)
    if not (folder and folder.is_kept()):
        Credentials(config, Meter())  # A bad file is known at once. Running routers have a last good one.
    with ExitStack() as cleanup:
        if folder:
            say(f"{'rejoining the' if folder.is_kept() else 'starting a'} private Ray cluster")
            cleanup.callback(private_ray.stop_unless_retained, folder)
            # A join that has begun is left to finish: Ray's client does not survive losing its cluster.
            joined = _join(private_ray.start(folder), name, give_up=lambda: False)
            leaving = threading.Event()
            cleanup.callback(leaving.set)
            threading.Thread(target=_end_with_ray, args=(folder, leaving), daemon=True).start()
        else:
            say(f"joining the Ray cluster at {(address := str(environment.ray_address()))}")
            joined = _join(address, name, give_up=lambda: stop.requested)
        if joined:
            cleanup.callback(ray.shutdown)
            stop.catch_signals()  # Ray has installed a handler that prints a stack trace.
            _serve(config, folder, stop, say, checked)
    say("stopped")


def _end_with_ray(folder: Folder, leaving: threading.Event) -> None:
    """The main thread would wait a minute for the head to come back."""
    folder.wait_for_end()
    if not leaving.is_set():
        with suppress(OSError):
            print("error: the private Ray cluster has died, and every process with it", file=sys.stderr)
        os._exit(1)


def _serve(config: Config, folder: Folder | None, stop: StopRequest, say: _Progress, checked: bool) -> None:
    record.claim()
    if teardown.NAME in cluster.actors():
        raise DeployError("this file's cluster is still stopping; try again when it has")
    if roster := record.load():
        roster.adopt(config)
        policy = Policy(config, roster)
        say(f"adopting the running cluster, with {len(roster.living('prefill', 'decode'))} workers")
    else:
        policy = _found(config, say, checked)
        policy.roster.private_folder = str(folder.path) if folder else None
    say(f"logs are in {cluster.log_directory(policy.roster.id)}")
    try:
        supervisor = Supervisor(config, policy, stop, say)
        if roster:
            supervisor.adopt()
        if supervisor.start():
            _announce(config, policy.roster, folder, stop)
            supervisor.watch()
    finally:
        if not policy.roster.has_served:
            teardown.kill_all()
        elif stop.requested:
            _stop(policy.roster, stop, say)


def _found(config: Config, say: _Progress, checked: bool) -> Policy:
    if config.redis:
        asyncio.run(_check_redis(config.redis))
    own, *others = cluster.nodes()
    nodes = [own, *(node for node in others if not node.draining)]
    slots = plan(config, nodes, force_cpu=os.environ.get(environment.PLATFORM) == "cpu")
    if checked:
        found = {slot.role: _gpu(config.pools[slot.role], slot.nodes[0], own) for slot in slots if slot.gpus}
        if problems := check(config, found, cpu=not slots[0].gpus).problems:
            raise DeployError("\n".join(problems))
    pools = " and ".join(f"{pool.replicas * pool.group_size} {role}" for role, pool in config.pools.items())
    say(f"starting {config.model} on the {'GPU' if slots[0].gpus else 'CPU'} with {pools} workers")
    policy = Policy(config, Roster.of(config, on_gpus=bool(slots[0].gpus)))
    policy.found(slots, nodes, _first_ports(config))
    return policy


def _gpu(pool: PoolConfig, node: Node, own: Node) -> gpus.Gpu | None:
    if pool.gpu:
        return gpus.named(pool.gpu)
    name = node.labels.get("ray.io/accelerator-type", "")
    return gpus.local() if node is own else gpus.named(name) if name in gpus.MEBIBYTES else None


def _first_ports(config: Config) -> tuple[int, int]:
    router = config.router
    try:
        return ports.unused(router) if router.share_ports else (router.grpc_port, router.http_port)
    except OSError as error:
        raise DeployError(str(error)) from None


async def _check_redis(config: RedisConfig) -> None:
    try:
        async with aclosing(RedisRegistry(config, "", b"")) as registry:
            await registry.membership()
    except RegistryError as error:
        raise DeployError(f"redis.url: {error}") from None


def _announce(config: Config, roster: Roster, folder: Folder | None, stop: StopRequest) -> None:
    host, first = config.router.host, roster.seats[0]
    addresses = [join_address(host, seat.ports[0]) for seat in roster.seats]
    for address in addresses:
        lifeline.hold(address, stop.request)
    if folder:
        folder.retain(addresses)
    print(f"ready grpc={addresses[0]} http={join_address(host, first.ports[1])}", flush=True)


def _stop(roster: Roster, stop: StopRequest, say: _Progress) -> None:
    say(f"stopping; running streams have up to {roster.drain_s:g} s to finish")
    actor = teardown.begin()
    teardown.wait_for_end([actor], roster.drain_s + 4 * teardown.CLOSE_S, give_up=lambda: stop.urgent)
    ray.kill(actor)
    teardown.kill_all()


def _join(address: str, name: str, give_up: Callable[[], bool]) -> bool:
    """Connects on a thread, because Ray retries a dead address for many minutes and cannot be interrupted."""
    joined: Future[bool] = Future()

    def connect() -> None:
        try:
            cluster.connect(address, name)
            joined.set_result(True)
        except DeployError as error:
            joined.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while not wait([joined], timeout=0.1).done:
        timed_out = time.monotonic() > deadline
        if timed_out or give_up():
            atexit.unregister(ray.shutdown)  # It would wait for the thread.
            if timed_out:
                raise DeployError(f"the Ray cluster at {address} has not answered in {_JOIN_TIMEOUT_S} s")
            return False
    return joined.result()
