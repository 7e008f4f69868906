"""The real router's process, with its ports, keys and quotas, around a cluster that has no engine."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import grpc
from prometheus_client import CollectorRegistry, generate_latest
from starlette.responses import Response

from baton.v1.inference_pb2 import GenerateResponse
from baton.v1.inference_pb2_grpc import InferenceServiceServicer, add_InferenceServiceServicer_to_server
from router.caller import AccessError, caller
from router.server import Router
from router.stream import Stream
from router.usage import UsageCollector


class Cluster:
    """Has one open stream while the file "streaming" exists."""

    def __init__(self, folder):
        self.links, self.closed_because, self._folder = {}, "the cluster is starting", folder

    @property
    def problem(self):
        return self.closed_because

    @property
    def streams(self):
        return (self._folder / "streaming").exists()

    async def connect(self, addresses, key):
        (self._folder / f"{os.getpid()}.key").write_bytes(key)
        self.closed_because = None

    def follow(self, addresses):
        info, load = SimpleNamespace(total_blocks=1), SimpleNamespace(running=0, used_blocks=0)
        link = SimpleNamespace(info=info, load=load, alive=True)
        self.links = {address.partition(":")[0]: link for address in addresses}

    def state_of(self, worker_id):
        return "ready"

    def fail_all(self, reason, resumable):
        (self._folder / f"{os.getpid()}.resumable").write_text(str(resumable))


class Doors(InferenceServiceServicer):
    """Both answer with the router's pid and the caller's tenant, and call it as the real cluster does.

    A gRPC prompt is its own answer. One with text stays open while a file of that name exists.
    """

    def __init__(self, cluster, folder, usage):
        self._cluster, self._folder, self._metrics = cluster, folder, CollectorRegistry()
        self._metrics.register(usage)

    async def Generate(self, request, context):
        who, stream = caller.get(), Stream("id", len(request.token_ids.ids), 99, 0)
        try:
            who.name_tenant(request.tenant)
            who.admit(1)
        except AccessError as error:
            await context.abort(grpc.StatusCode.ABORTED, f"{error.status}: {error}")
        if self._cluster.problem:
            await context.abort(grpc.StatusCode.UNAVAILABLE, self._cluster.problem)
        who.open(stream, stream.prompt_tokens)
        stream.output.extend(request.token_ids.ids)
        await context.write(GenerateResponse(text=f"{os.getpid()} {who.tenant}"))
        while request.text and (self._folder / request.text).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        who.close(stream)

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/metrics":
            text = generate_latest(self._metrics)
        else:
            text = "" if scope["path"] == "/health" else f"{os.getpid()} {caller.get().tenant}"
        await Response(text, 503 if self._cluster.problem else 200)(scope, receive, send)


class LightRouter(Router):
    def _build(self):
        cluster = Cluster(folder := Path(self._config.model))
        doors = Doors(cluster, folder, UsageCollector(self._meter, self._credentials))
        return cluster, lambda server: add_InferenceServiceServicer_to_server(doors, server), doors
