"""The operator's gRPC API."""

import threading

from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminServiceServicer
from router.cluster import Cluster


class AdminService(AdminServiceServicer):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.shutdown_requested = threading.Event()

    async def Status(self, request: pb.StatusRequest, context: object) -> pb.StatusResponse:
        return pb.StatusResponse(
            workers=(
                pb.WorkerStatus(
                    id=link.info.id,
                    role=link.info.role,
                    state="ready" if link.alive else "dead",
                    pid=link.info.pid,
                    running=link.load.running if link.alive else 0,
                    used_blocks=link.load.used_blocks if link.alive else 0,
                    total_blocks=link.info.total_blocks,
                )
                for link in self._cluster.links.values()
            )
        )

    async def Shutdown(self, request: pb.ShutdownRequest, context: object) -> pb.ShutdownResponse:
        self.shutdown_requested.set()
        return pb.ShutdownResponse()
