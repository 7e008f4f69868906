"""The two sides of a move that lie in another process."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

import grpc

from baton.v1.transfer_pb2 import Ack, Claim, Cursor, Part, ReadRequest, WriteRequest
from kvtransfer.errors import MoveError
from kvtransfer.status import raise_from_status


class RemoteSource:
    def __init__(self, call: grpc.aio.StreamStreamCall[ReadRequest, Part], peer: str, snapshot: str) -> None:
        self.peer = peer
        self._call, self._snapshot = call, snapshot
        self._complete = False

    async def parts(self) -> AsyncIterator[Part]:
        with raise_from_status():
            await self._call.write(ReadRequest(snapshot=self._snapshot, boot_id=self.peer))
            while not self._complete and isinstance(part := await self._call.read(), Part):
                self._complete = part.HasField("cursor")
                yield part

    async def confirm(self) -> None:
        with raise_from_status():
            await self._call.done_writing()
            await self._call.read()  # Raises unless the status is OK.

    async def reject(self) -> None:
        if self._complete:  # Until then the source is not listening.
            with suppress(MoveError), raise_from_status():
                await self._call.write(ReadRequest(damaged=True))
                await self.confirm()


class StoreDestination:
    def __init__(
        self, call: grpc.aio.StreamStreamCall[WriteRequest, Claim], peer: str, snapshot: str, row_bytes: int
    ) -> None:
        self.peer = peer
        self._call, self._snapshot, self._row_bytes = call, snapshot, row_bytes

    async def claim(self, part: Part) -> Mapping[int, int]:
        return await self._ask(WriteRequest(snapshot=self._snapshot, row_bytes=self._row_bytes, part=part))

    async def commit(self, cursor: Cursor) -> None:
        await self._ask(WriteRequest(snapshot=self._snapshot, commit=Ack()))

    async def _ask(self, request: WriteRequest) -> Mapping[int, int]:
        with raise_from_status():
            await self._call.write(request)
            claim = await self._call.read()
        if not isinstance(claim, Claim):
            raise MoveError("the store ended the call")
        return claim.rows
