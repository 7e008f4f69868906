"""A router's process: its two ports, from binding them to draining them."""

import asyncio
import gc
import socket
import time

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.client import MAX_MESSAGE_BYTES
from baton.config import Config
from baton.rpc import LoopThread, join_address
from baton.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

INFERENCE_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["AdminService"].full_name
POLL_S = 0.1
# For the last messages of finished or failed streams to reach their clients.
FLUSH_S = 2


class Router:
    """Its methods block, and any thread may call them."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._thread = LoopThread("router")
        self._thread.run(self._start())

    def connect(self, worker_addresses: list[str]) -> None:
        self._thread.run(self._connect(worker_addresses))

    def wait_for_shutdown_request(self) -> None:
        self._admin.shutdown_requested.wait()

    def drain(self) -> None:
        """Refuse new requests, give the open ones `drain_s` to finish, and close the ports."""
        self._thread.run(self._drain())

    async def _start(self) -> None:
        listener = self._bind()
        # vLLM takes many seconds to import, and a taken port should be known at once.
        from router.admin import AdminService
        from router.cluster import Cluster
        from router.grpc_door import InferenceService
        from router.http_door import build_app

        self._cluster = Cluster(self._config)
        self._admin, self._health = AdminService(self._cluster), health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceService(self._cluster), self._grpc)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(self._admin, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        services = [INFERENCE_SERVICE, ADMIN_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._grpc)
        await self._publish_health()
        await self._grpc.start()
        self._http = uvicorn.Server(
            uvicorn.Config(
                build_app(self._cluster),
                lifespan="off",
                access_log=False,
                log_level="warning",
                timeout_graceful_shutdown=FLUSH_S,
            )
        )
        self._serving = asyncio.create_task(self._http.serve([listener]))
        self._reporting = asyncio.create_task(self._keep_health())
        gc.freeze()  # A full collection over vLLM's modules would stall every stream.

    def _bind(self) -> socket.socket:
        ports = self._config.router
        self._grpc = grpc.aio.server(
            options=(("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES))
        )
        try:
            port = self._grpc.add_insecure_port(address := join_address(ports.host, ports.grpc_port))
        except RuntimeError:
            raise OSError(f"router.grpc_port: cannot listen on {address}; is it taken?") from None
        self.grpc_address = join_address(ports.host, port)
        try:
            family = socket.AF_INET6 if ":" in ports.host else socket.AF_INET
            listener = socket.create_server((ports.host, ports.http_port), family=family)
        except OSError as error:
            raise OSError(f"router.http_port: cannot listen: {error.strerror}") from None
        self.http_address = join_address(ports.host, listener.getsockname()[1])
        return listener

    async def _connect(self, worker_addresses: list[str]) -> None:
        await self._cluster.connect(worker_addresses)
        await self._publish_health()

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

    async def _drain(self) -> None:
        self._cluster.closed_because = "the cluster is stopping"
        deadline = time.monotonic() + self._config.router.drain_s
        while self._cluster.streams and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        self._cluster.fail_all("the cluster stopped before the answer was complete")
        self._http.should_exit = True
        await asyncio.gather(self._grpc.stop(FLUSH_S), self._serving)
