"""`baton up`, from joining Ray to leaving it."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress

import ray

from baton.config import Config
from deploy import cluster, environment, lifeline
from deploy.errors import DeployError
from deploy.plan import plan
from deploy.private_ray import PrivateRay
from deploy.signals import StopRequest
from deploy.supervisor import Supervisor

_JOIN_TIMEOUT_S = 30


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
        if address := environment.ray_address():
            say(f"joining the Ray cluster at {address}")
            joined = _join(address, give_up=lambda: stop.requested)
        else:
            say("starting a private Ray cluster")
            address = cleanup.enter_context(closing(PrivateRay())).address()
            # A join that has begun is left to finish: Ray's client does not survive losing its cluster.
            joined = not stop.requested and _join(address, give_up=lambda: False)
        if joined:
            cleanup.callback(ray.shutdown)
            stop.catch_signals()  # Ray has installed a handler that prints a stack trace.
        if not stop.requested:
            _serve(config, stop, say)
    say("stopped")


def _serve(config: Config, stop: StopRequest, say: _Progress) -> None:
    nodes = cluster.nodes()
    slots = plan(config, nodes, force_cpu=os.environ.get(environment.PLATFORM) == "cpu")
    pools = " and ".join(f"{pool.replicas} {role}" for role, pool in config.pools.items())
    say(f"starting {config.model} on the {'GPU' if slots[0].gpus else 'CPU'} with {pools} workers")
    say(f"logs are in {cluster.log_directory()}")
    supervisor = Supervisor(config, slots, stop, say)
    try:
        if addresses := supervisor.start(router_node=nodes[0]):
            grpc_address, http_address = addresses
            lifeline.hold(grpc_address, stop.request)
            print(f"ready grpc={grpc_address} http={http_address}", flush=True)
            supervisor.watch()
    finally:
        supervisor.stop()


def _join(address: str, give_up: Callable[[], bool]) -> bool:
    """Connects on a thread, because Ray retries a dead address for many minutes and cannot be interrupted."""
    joined: Future[bool] = Future()

    def connect() -> None:
        try:
            cluster.connect(address)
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
