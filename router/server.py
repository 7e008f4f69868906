"""A router's process: its two ports, from binding them to draining them."""

import asyncio
import gc
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.client import MAX_MESSAGE_BYTES
from baton.config import Config
from baton.registry import Membership, MemoryRegistry, Order, RedisRegistry
from baton.rpc import LoopThread, join_address
from baton.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from router.admin import AdminService
from router.directory import Directory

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
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_ping_strikes", 0),  # Clients ping to notice a frozen router.
)


@dataclass(frozen=True)
class Report:
    """What a router tells the supervisor."""

    orders: list[Order]
    running: dict[str, int]  # by worker


class Router:
    """Its methods block, and any thread may call them. A `late` one joins a cluster that serves already."""

    def __init__(
        self, config: Config, cluster_id: str, key: bytes, ports: tuple[int, int], late: bool
    ) -> None:
        self._config, self._key, self._late = config, key, late
        self._following = False
        self._thread = LoopThread("router")
        self._thread.run(self._start(cluster_id, ports))

    @property
    def shutdown_requested(self) -> bool:
        return self._admin.shutdown_requested

    def exchange(self, membership: Membership) -> Report:
        """The supervisor's regular call."""
        return self._thread.run(self._exchange(membership))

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

        cluster = Cluster(self._config)
        service = InferenceService(cluster)
        add = inference_pb2_grpc.add_InferenceServiceServicer_to_server
        return cluster, lambda server: add(service, server), build_app(cluster)

    async def _start(self, cluster_id: str, ports: tuple[int, int]) -> None:
        # At first, a taken port should be known at once. Later, clients are better refused than kept waiting.
        listener = None if self._late else self._bind(*ports)
        self._cluster, add_grpc_door, app = self._build()
        listener = listener or self._bind(*ports)
        redis = self._config.redis
        registry = RedisRegistry(redis, cluster_id, self._key) if redis else MemoryRegistry()
        self._directory = Directory(registry, self._follow)
        self._admin, self._health = AdminService(self._cluster, self._directory), health.aio.HealthServicer()
        add_grpc_door(self._grpc)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(self._admin, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        services = [INFERENCE_SERVICE, ADMIN_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._grpc)
        await self._publish_health()
        await self._grpc.start()
        self._http = uvicorn.Server(
            uvicorn.Config(
                app, lifespan="off", access_log=False, log_level="warning", timeout_graceful_shutdown=FLUSH_S
            )
        )
        self._serving = asyncio.create_task(self._http.serve([listener]))
        self._reporting = asyncio.create_task(self._keep_health())
        self._syncing = asyncio.create_task(self._directory.keep_in_sync())
        gc.freeze()  # A full collection over vLLM's modules would stall every stream.

    def _bind(self, grpc_port: int, http_port: int) -> socket.socket:
        host = self._config.router.host
        self._grpc = grpc.aio.server(options=_OPTIONS)
        try:
            grpc_port = self._grpc.add_insecure_port(address := join_address(host, grpc_port))
        except RuntimeError:
            raise OSError(f"router.grpc_port: cannot listen on {address}; is it taken?") from None
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, http_port), family=family)
        except OSError as error:
            raise OSError(f"router.http_port: cannot listen: {error.strerror}") from None
        self.ports = grpc_port, listener.getsockname()[1]
        return listener

    async def _exchange(self, membership: Membership) -> Report:
        self._directory.hear_supervisor(membership)
        running = {worker: link.load.running for worker, link in self._cluster.links.items()}
        return Report(self._directory.orders, running)

    async def _connect(self) -> None:
        await self._cluster.connect([] if self._late else self._worker_addresses(), self._key)
        self._following = True
        self._follow()
        await _wait_until(lambda: not self._cluster.problem, CONNECT_S)
        await self._publish_health()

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
        who = "this router" if alone else "the cluster"
        self._cluster.closed_because = f"{who} is stopping"
        await _wait_until(lambda: not self._cluster.streams, self._config.router.drain_s)
        self._cluster.fail_all(f"{who} stopped before the answer was complete", resumable=alone)
        self._http.should_exit = True
        await asyncio.gather(self._grpc.stop(FLUSH_S), self._serving)


async def _wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(POLL_S)
