"""A router's process: its two ports, from binding them to draining them."""

import asyncio
import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.client import MAX_MESSAGE_BYTES
from baton.config import Config
from baton.registry import Ledger, Membership, MemoryRegistry, Order, RedisRegistry
from baton.rpc import LoopThread
from baton.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from router import ports
from router.admin import AdminService
from router.credentials import Credentials
from router.directory import SYNC_S, Directory
from router.gate import Gate, GrpcGate, HttpGate
from router.meter import Meter
from router.usage import UsageCollector

if TYPE_CHECKING:
    from router.cluster import Cluster

INFERENCE_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["AdminService"].full_name
POLL_S = 0.1
# For the last messages of finished or failed streams to reach their clients.
FLUSH_S = 2
# How long a late router tries to reach both pools before it counts as ready all the same.
CONNECT_S = 5
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_ping_strikes", 0),  # Clients ping to notice a frozen router.
)


@dataclass(frozen=True)
class Report:
    """What a router tells the supervisor."""

    orders: list[Order]
    running: dict[str, int]  # by worker
    ledger: Ledger | None


class Router:
    """Its methods block, and any thread may call them. A `late` one joins a cluster that serves already."""

    def __init__(
        self, config: Config, cluster_id: str, key: bytes, ports: tuple[int, int], late: bool, seat: int = 0
    ) -> None:
        self._config, self._key, self._late, self.ports = config, key, late, ports
        self._meter = Meter(config.access.max_streams, seat)
        self._credentials = Credentials(config, self._meter)
        self._gate = Gate(self._credentials, self._meter)
        self._following = False
        self._thread = LoopThread("router")
        self._thread.run(self._start(cluster_id))

    @property
    def shutdown_requested(self) -> bool:
        return self._admin.shutdown_requested

    def exchange(self, membership: Membership, ledgers: Sequence[Ledger] = ()) -> Report:
        """The supervisor's regular call."""
        return self._thread.run(self._exchange(membership, ledgers))

    def connect(self) -> None:
        """Opens for requests. Unless it is late, raises if a worker is unlike the others or out of reach."""
        self._thread.run(self._connect())

    def drain(self, alone: bool) -> None:
        """Refuses new requests, gives the open ones `drain_s` to finish, and closes the ports."""
        self._thread.run(self._drain(alone))

    def _build(self) -> "tuple[Cluster, Callable[[grpc.aio.Server], None], Any]":
        """The cluster, what adds its gRPC door to a server, and its HTTP door. Slow: it imports vLLM."""
        from router.cluster import Cluster
        from router.grpc_door import InferenceService
        from router.http_door import build_app

        cluster = Cluster(self._config, self._meter.figures)
        service = InferenceService(cluster)
        add = inference_pb2_grpc.add_InferenceServiceServicer_to_server
        app = build_app(cluster)
        app.state.metrics.register(UsageCollector(self._meter, self._credentials))
        return cluster, lambda server: add(service, server), app

    async def _start(self, cluster_id: str) -> None:
        options = (*_OPTIONS, ("grpc.so_reuseport", int(self._config.router.share_ports)))
        self._grpc = grpc.aio.server(options=options, interceptors=[GrpcGate(self._gate)])
        # At first, a taken port should be known at once. Later, clients are better refused than kept waiting.
        if not self._late:
            self._bind()
        self._cluster, add_grpc_door, app = self._build()
        redis = self._config.redis
        registry = RedisRegistry(redis, cluster_id, self._key) if redis else MemoryRegistry()
        self._directory = Directory(registry, self._follow, self._meter)
        self._admin, self._health = AdminService(self._cluster, self._directory), health.aio.HealthServicer()
        add_grpc_door(self._grpc)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(self._admin, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        services = [INFERENCE_SERVICE, ADMIN_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._grpc)
        tls = self._credentials.tls
        http = uvicorn.Config(
            HttpGate(app, self._gate),
            lifespan="off",
            ws="none",
            access_log=False,
            log_level="warning",
            timeout_graceful_shutdown=FLUSH_S,
            ssl_context_factory=(lambda *_: tls.for_http()) if tls else None,
        )
        self._http = uvicorn.Server(http)
        await self._publish_health()
        if not self._listens_last:
            await self._listen()
        self._reporting = asyncio.create_task(self._keep_health())
        self._syncing = asyncio.create_task(self._directory.keep_in_sync())
        self._reloading = asyncio.create_task(self._credentials.keep_fresh())
        gc.freeze()  # A full collection over vLLM's modules would stall every stream.

    @property
    def _listens_last(self) -> bool:
        """A shared port would hand it clients that the other routers can serve."""
        return self._late and self._config.router.share_ports

    def _bind(self) -> None:
        router, tls = self._config.router, self._credentials.tls
        grpc_port = ports.bind_grpc(self._grpc, router.host, self.ports[0], tls.for_grpc() if tls else None)
        self._listener = ports.listen("http_port", router.host, self.ports[1], router.share_ports)
        self.ports = grpc_port, self._listener.getsockname()[1]

    async def _listen(self) -> None:
        if self._late:
            self._bind()
        await self._grpc.start()
        self._serving = asyncio.create_task(self._http.serve([self._listener]))

    async def _exchange(self, membership: Membership, ledgers: Sequence[Ledger]) -> Report:
        self._directory.hear_supervisor(membership)
        self._meter.read(ledgers)
        running = {worker: link.load.running for worker, link in self._cluster.links.items()}
        return Report(self._directory.orders, running, self._meter.write())

    async def _connect(self) -> None:
        self._meter.open()
        await self._cluster.connect([] if self._late else self._worker_addresses(), self._key)
        self._following = True
        self._follow()
        await _wait_until(lambda: not self._cluster.problem, CONNECT_S)
        await self._publish_health()
        if self._listens_last:
            await self._listen()

    def _follow(self) -> None:
        if self._following:
            self._cluster.follow(self._worker_addresses())

    def _worker_addresses(self) -> list[str]:
        workers = self._directory.membership.workers
        return [
            worker.address for worker in workers if worker.state in ("ready", "draining") and worker.address
        ]

    async def _keep_health(self) -> None:
        serving = False
        while True:
            await asyncio.sleep(POLL_S)
            if serving != (serving := not self._cluster.problem):
                await self._publish_health()

    async def _publish_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", INFERENCE_SERVICE):
            await self._health.set(service, states.NOT_SERVING if self._cluster.problem else states.SERVING)

    async def _drain(self, alone: bool) -> None:
        who, drain_s = "this router" if alone else "the cluster", self._config.router.drain_s
        closing = None
        if alone and self._config.router.share_ports:
            # New connections go to the other routers, and a call that has got this far is served.
            closing = asyncio.create_task(self._close(drain_s + FLUSH_S))
            await asyncio.wait([closing], timeout=drain_s)
            drain_s = 0
        self._cluster.closed_because = f"{who} is stopping"
        await _wait_until(lambda: not self._cluster.streams, drain_s)
        self._cluster.fail_all(f"{who} stopped before the answer was complete", resumable=alone)
        await (closing or self._close(FLUSH_S))
        if alone:
            await asyncio.sleep(SYNC_S)  # For its last ledger to leave.

    async def _close(self, grace_s: float) -> None:
        """Stops listening, and waits for the open calls to end."""
        self._http.config.timeout_graceful_shutdown = math.ceil(grace_s)
        self._http.should_exit = True
        await asyncio.gather(self._grpc.stop(grace_s), self._serving)


async def _wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(POLL_S)
