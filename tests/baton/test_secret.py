import os

import grpc
import pytest

from baton import secret
from baton.rpc import internal_channel, internal_server
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceStub, add_WorkerServiceServicer_to_server
from router.link import Link


class Worker:
    sessions = 0

    async def Session(self, requests, context):
        self.sessions += 1
        await context.write(pb.Report(info=pb.WorkerInfo(id="decode-0")))


@pytest.fixture
async def worker():
    server, (worker := Worker()).address = internal_server("127.0.0.1")
    add_WorkerServiceServicer_to_server(worker, server)
    await server.start()
    yield worker
    await server.stop(None)


async def test_a_port_takes_only_callers_with_the_secret(worker):
    ours, theirs = secret._identity(os.environ[secret.VARIABLE]), secret._identity("another")
    options = [("grpc.ssl_target_name_override", secret.NAME), ("grpc.enable_http_proxy", 0)]
    strangers = [grpc.aio.insecure_channel(worker.address, options)] + [
        grpc.aio.secure_channel(worker.address, grpc.ssl_channel_credentials(ours[1], *identity), options)
        for identity in ((), theirs)
    ]
    for channel in strangers:
        async with channel:
            assert await WorkerServiceStub(channel).Session().code() == grpc.StatusCode.UNAVAILABLE
    assert not worker.sessions
    async with internal_channel(worker.address) as channel:
        assert (await WorkerServiceStub(channel).Session().read()).info.id == "decode-0"


async def test_a_router_does_not_take_another_clusters_worker(worker, monkeypatch):
    monkeypatch.setenv(secret.VARIABLE, "another")
    with pytest.raises(ConnectionError, match="cannot reach the worker"):
        await Link(worker.address).open()
    assert not worker.sessions
