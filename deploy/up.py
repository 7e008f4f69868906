"""`baton up`, from joining Ray to leaving it."""

import os
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress

import ray

from baton.config import Config
from deploy import cluster, environment, lifeline
from deploy.errors import DeployError
from deploy.plan import plan
from deploy.signals import StopRequest
from deploy.supervisor import Supervisor

_JOIN_TIMEOUT_S = 60


class _Progress:
    """Prints lines on stderr, each with the seconds since the start."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def __call__(self, message: str) -> None:
        # A closed terminal or pipe is no reason to stop serving.
        with suppress(OSError):
            print(f"[{time.monotonic() - self._start:5.1f} s] {message}", file=sys.stderr, flush=True)


def run(config: Config, stop: StopRequest) -> None:
    """Serves until told to stop. However it ends, all that it started has ended first."""
    say = _Progress()
    with ExitStack() as cleanup:
        address = environment.ray_address()
        say(f"joining the Ray cluster at {address}" if address else "starting a private Ray cluster")
        _join(address or cleanup.enter_context(cluster.private_cluster()), stop)
        if stop.requested:
            return
        cleanup.callback(ray.shutdown)

        nodes = cluster.nodes()
        slots = plan(config, nodes, force_cpu=os.environ.get(environment.PLATFORM) == "cpu")
        pools = " and ".join(f"{pool.replicas} {role}" for role, pool in config.pools.items())
        say(f"starting {config.model} on the {'GPU' if slots[0].gpus else 'CPU'} with {pools} workers")
        say(f"logs are in {cluster.log_directory()}")

        supervisor = Supervisor(config, slots, stop, say)
        cleanup.callback(supervisor.stop)
        if addresses := supervisor.start(router_node=nodes[0]):
            grpc_address, http_address = addresses
            lifeline.hold(grpc_address)
            print(f"ready grpc={grpc_address} http={http_address}", flush=True)
            supervisor.watch()
    say("stopped")


def _join(address: str, stop: StopRequest) -> None:
    """Connects on a thread, because Ray retries a dead address for many minutes and cannot be interrupted."""
    joined: Future[None] = Future()

    def connect() -> None:
        try:
            joined.set_result(cluster.connect(address))
        except DeployError as error:
            joined.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while not wait([joined], timeout=0.1).done:
        if stop.requested:
            return
        if time.monotonic() > deadline:
            raise DeployError(f"the Ray cluster at {address} has not answered in {_JOIN_TIMEOUT_S} s")
    joined.result()
    stop.catch_signals()  # Ray has installed a handler that prints a stack trace.
