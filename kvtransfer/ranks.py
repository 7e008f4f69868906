"""The tensor-parallel ranks of one pool, wherever their processes are."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

import grpc

from baton.rpc import internal_channel, internal_server
from baton.v1.transfer_pb2 import Ack, CopyJob, Part, Region
from baton.v1.transfer_pb2_grpc import RankServiceServicer, RankServiceStub, add_RankServiceServicer_to_server
from kvtransfer.rank import Rank
from kvtransfer.status import raise_from_status, status_from_error

Context = grpc.aio.ServicerContext[Any, Any]


class Ranks:
    """All ranks hold the same bytes: the first one is the pool as a source, and each reads its own."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._ranks = ranks

    async def attach(self, place: Region) -> None:
        await _all(rank.attach(place) for rank in self._ranks)

    async def detach(self, place: Region) -> None:
        await _all(rank.detach(place) for rank in self._ranks)

    async def copy(self, job: CopyJob) -> None:
        await _all(rank.copy(job) for rank in (self._ranks[:1] if job.outward else self._ranks))

    async def checksum(self, part: Part) -> Part:
        return await self._ranks[0].checksum(part)


async def _all(calls: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Wait for every rank, even after one has failed: the others may still be writing."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if result is not None:
            raise result


class RemoteRank:
    def __init__(self, address: str) -> None:
        self._stub = RankServiceStub(internal_channel(address))

    async def attach(self, place: Region) -> None:
        with raise_from_status():
            await self._stub.Attach(place)

    async def detach(self, place: Region) -> None:
        with raise_from_status():
            await self._stub.Detach(place)

    async def copy(self, job: CopyJob) -> None:
        with raise_from_status():
            await self._stub.Copy(job)

    async def checksum(self, part: Part) -> Part:
        with raise_from_status():
            return await self._stub.Checksum(part)


class RankService(RankServiceServicer):
    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    async def start(self, host: str) -> str:
        """Serve on a free port, and return the address."""
        self._server, address = internal_server(host)
        add_RankServiceServicer_to_server(self, self._server)
        await self._server.start()
        return address

    async def Attach(self, request: Region, context: Context) -> Ack:
        return await _acknowledge(self._rank.attach(request), context)

    async def Detach(self, request: Region, context: Context) -> Ack:
        return await _acknowledge(self._rank.detach(request), context)

    async def Copy(self, request: CopyJob, context: Context) -> Ack:
        return await _acknowledge(self._rank.copy(request), context)

    async def Checksum(self, request: Part, context: Context) -> Part:
        return await self._rank.checksum(request)


async def _acknowledge(work: Coroutine[Any, Any, None], context: Context) -> Ack:
    async with status_from_error(context):
        await work
    return Ack()
