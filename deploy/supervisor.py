"""Starts the stores, the workers and the router, watches them, and stops them.

1. Every actor is created on the node that the plan chose, and all start at once. A decoder waits only
   for its node's store.
2. When all serve, the router connects to the workers and the cluster is ready.
3. A worker's or a store's death is reported. The router's ends the cluster.
4. On a request to stop, the router drains, the workers close, and every actor is killed.

All of it runs on one thread, which waits for whichever call to an actor ends next.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from baton.config import Config
from deploy import environment
from deploy.errors import DeployError
from deploy.member import Member
from deploy.plan import Node, Slot
from deploy.signals import StopRequest

_POLL_S = 0.1
_PLACEMENT_TIMEOUT_S = 120
_CLOSE_TIMEOUT_S = 10

Call = Any  # Ray's reference to the result of a call to an actor


class Supervisor:
    def __init__(
        self, config: Config, slots: list[Slot], stop: StopRequest, say: Callable[[str], None]
    ) -> None:
        self._config = config
        self._slots = slots
        self._stop = stop
        self._say = say
        self._members: list[Member] = []
        self._starting: set[Member] = set()
        self._unplaced: set[Member] = set()
        self._workers: dict[Member, str] = {}  # those that serve, with their addresses
        self._stores: dict[Node, Call] = {}  # each resolves to the store's address
        self._calls: dict[Call, tuple[Member, Callable[[Any], None]]] = {}
        self._ready = False

    def start(self, router_node: Node) -> tuple[str, str] | None:
        """Returns the gRPC and HTTP addresses once the cluster serves, or None if it is told to stop."""
        self._start_router(router_node)
        for slot in self._slots:
            self._start_worker(slot)
        self._run_until(lambda: not self._unplaced, _PLACEMENT_TIMEOUT_S)
        if self._unplaced and not self._stop.requested:
            names = ", ".join(sorted(member.name for member in self._unplaced))
            raise DeployError(
                f"Ray has not started {names} after {_PLACEMENT_TIMEOUT_S} s\n"
                "Another job may have taken the GPUs; `ray status` shows what is in use."
            )
        self._run_until(lambda: not self._starting)
        if self._stop.requested:
            return None
        addresses = [self._workers[member] for member in self._members if member in self._workers]
        connected = self._router.actor.call.remote("connect", addresses)
        self._expect(self._router, connected, self._on_connected)
        self._run_until(lambda: self._ready)
        return self._addresses if self._ready else None

    def watch(self) -> None:
        """Returns when the cluster is told to stop. Raises if the router dies."""
        self._run_until(lambda: False)

    def stop(self) -> None:
        """Drains if the cluster serves, then ends every actor. Safe after any failure."""
        if self._ready and self._stop.requested:
            drain_s = self._config.router.drain_s
            self._say(f"stopping; running streams have up to {drain_s:g} s to finish")
            self._finish([self._router.actor.call.remote("drain")], drain_s + _CLOSE_TIMEOUT_S)
        self._finish((worker.actor.call.remote("close") for worker in self._workers), _CLOSE_TIMEOUT_S)
        deaths = [member.actor.live.remote() for member in self._members]
        for member in self._members:
            member.kill()
        self._finish(deaths, _CLOSE_TIMEOUT_S)

    def _start_router(self, node: Node) -> None:
        defaults = environment.node_defaults(node)
        self._router = Member("router", node, defaults, overrides={environment.PLATFORM: "cpu"})
        self._launch(self._router, self._on_router_started, "router.server:Router", self._config)

    def _start_worker(self, slot: Slot) -> None:
        defaults = environment.worker_defaults(slot, self._slots)
        worker = Member(slot.worker_id, slot.node, defaults, gpus=slot.gpus)
        on_started = partial(self._on_worker_started, worker)
        arguments = (slot.worker_id, self._config, slot.node.address)
        if slot.role == "prefill":
            self._launch(worker, on_started, "prefill.worker:PrefillWorker", *arguments)
        else:
            self._launch(worker, on_started, "decode.worker:DecodeWorker", *arguments, self._store(slot.node))

    def _store(self, node: Node) -> Call | None:
        """The address of the node's store, which is started on first use."""
        size_bytes = int(self._config.store.bytes)
        if size_bytes and node not in self._stores:
            store = Member(f"store-{len(self._stores)}", node, environment.node_defaults(node))
            self._stores[node] = self._launch(
                store, lambda _: None, "kvtransfer.store:Store", size_bytes, node.address
            )
        return self._stores.get(node)

    def _launch(self, member: Member, then: Callable[[Any], None], factory: str, *arguments: Any) -> Call:
        def on_started(address: Any) -> None:
            self._starting.remove(member)
            self._say(f"{member.name} has started")
            self._expect(member, member.actor.live.remote(), lambda _: None)
            then(address)

        self._members.append(member)
        self._starting.add(member)
        self._unplaced.add(member)
        self._expect(member, member.actor.__ray_ready__.remote(), lambda _: self._unplaced.remove(member))
        attributes = ("grpc_address", "http_address") if member is self._router else ("address",)
        started = member.actor.start.remote(factory, attributes, *arguments)
        self._expect(member, started, on_started)
        return started

    def _on_router_started(self, addresses: tuple[str, str]) -> None:
        self._addresses = addresses
        asked = self._router.actor.call.remote("wait_for_shutdown_request")
        self._expect(self._router, asked, lambda _: self._stop.request())

    def _on_worker_started(self, worker: Member, address: str) -> None:
        self._workers[worker] = address

    def _on_connected(self, _: None) -> None:
        self._ready = True

    def _on_failure(self, member: Member, error: RayError) -> None:
        if not self._ready:
            raise DeployError(member.explain("failed to start", error))
        if member is self._router:
            raise DeployError(member.explain("died", error))
        self._workers.pop(member, None)
        self._say(member.explain("died", error))

    def _expect(self, member: Member, call: Call, then: Callable[[Any], None]) -> None:
        self._calls[call] = (member, then)

    def _run_until(self, done: Callable[[], bool], timeout_s: float = float("inf")) -> None:
        """Handles the calls that end, until `done()`, the timeout or a request to stop."""
        deadline = time.monotonic() + timeout_s
        while not (done() or self._stop.requested or time.monotonic() > deadline):
            # Of several calls that have ended, Ray returns the earliest. So a store's failure comes
            # before that of the decoders which were waiting for it.
            ended, _ = ray.wait(list(self._calls), timeout=_POLL_S)
            if not ended or self._stop.requested:
                continue
            member, then = self._calls.pop(ended[0])
            try:
                result = ray.get(ended[0])
            except RayError as error:
                self._on_failure(member, error)
            else:
                then(result)

    def _finish(self, calls: Iterable[Call], timeout_s: float) -> None:
        """Waits for the calls to end in any way, unless the operator loses patience."""
        pending = list(calls)
        deadline = time.monotonic() + timeout_s
        while pending and not self._stop.urgent and time.monotonic() < deadline:
            _, pending = ray.wait(pending, num_returns=len(pending), timeout=_POLL_S)
