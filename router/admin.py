"""The operator's gRPC API."""

from typing import TYPE_CHECKING, Any

import grpc

from baton.config import MAX_REPLICAS
from baton.registry import Entry, Order, RegistryError
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminServiceServicer
from router.directory import Directory

if TYPE_CHECKING:
    from router.cluster import Cluster

Context = grpc.aio.ServicerContext[Any, Any]


class AdminService(AdminServiceServicer):
    def __init__(self, cluster: "Cluster", directory: Directory) -> None:
        self._cluster = cluster
        self._directory = directory
        self.shutdown_requested = False

    async def Status(self, request: pb.StatusRequest, context: object) -> pb.StatusResponse:
        membership = self._directory.membership
        status = pb.StatusResponse(workers=map(self._worker_status, membership.workers))
        for entry in membership.entries:
            common: dict[str, Any] = {"id": entry.id, "state": entry.state, "pid": entry.pid}
            if entry.kind == "router":
                status.routers.add(**common, grpc_address=entry.address, http_address=entry.http_address)
            elif entry.kind == "store":
                status.stores.add(**common, address=entry.address)
        return status

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        if request.worker not in (worker.id for worker in self._directory.membership.workers):
            problem = f"there is no worker {request.worker!r:.60}; `baton status` lists them"
            await context.abort(grpc.StatusCode.NOT_FOUND, problem)
        await self._submit(Order(drain=request.worker), context)
        return pb.DrainResponse()

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> pb.ScaleResponse:
        role: Any = request.role
        if role not in ("prefill", "decode"):
            problem = f"the role is prefill or decode, not {role!r:.60}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        if not 1 <= request.replicas <= MAX_REPLICAS:
            problem = f"a pool has 1 to {MAX_REPLICAS} replicas, not {request.replicas}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        if request.replicas > (most := self._directory.membership.max_replicas.get(role, MAX_REPLICAS)):
            problem = f"the cluster has GPUs for {most} {role} replicas, not {request.replicas}"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        await self._submit(Order(replicas={role: request.replicas}), context)
        return pb.ScaleResponse()

    async def Examine(self, request: pb.ExamineRequest, context: Context) -> pb.ExamineResponse:
        if problem := self._cluster.problem:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        from router.doctor import Doctor  # It imports vLLM, which the ports must not wait for.

        cluster = self._cluster
        workers = [link for worker, link in cluster.links.items() if cluster.state_of(worker) == "ready"]
        if len({link.info.role for link in workers}) < 2:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "a pool has no ready worker")
        doctor = Doctor(workers, cluster.frontend.model_config)
        return pb.ExamineResponse(findings=await doctor.examine(request.prompt_tokens))

    async def Shutdown(self, request: pb.ShutdownRequest, context: object) -> pb.ShutdownResponse:
        self.shutdown_requested = True  # Not an order: it must work without Redis and without a supervisor.
        return pb.ShutdownResponse()

    async def _submit(self, order: Order, context: Context) -> None:
        if not self._directory.supervised:
            problem = "no supervisor is in touch; if `baton up` has ended, run it again with the same file"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        try:
            await self._directory.submit(order)
        except RegistryError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _worker_status(self, entry: Entry) -> pb.WorkerStatus:
        """The supervisor knows of a start and an end first, and this router of all between."""
        status = pb.WorkerStatus(id=entry.id, role=entry.kind, state=entry.state, pid=entry.pid)
        status.group, status.rank = entry.group, entry.rank
        link = self._cluster.links.get(entry.id)
        if entry.state == "ready":
            status.state = self._cluster.state_of(entry.id) if link else "starting"
        if link:
            status.total_blocks = link.info.total_blocks
            if link.alive and entry.state != "dead":
                status.running, status.used_blocks = link.load.running, link.load.used_blocks
        return status
