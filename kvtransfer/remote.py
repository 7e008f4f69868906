"""The two sides of a move that lie in another process."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

import grpc

from baton.v1.transfer_pb2 import Ack, Claim, Cursor, Part, ReadRequest, WriteRequest
from kvtransfer.errors import MoveError
from kvtransfer.status import raise_from_status


class RemoteSource:
    def __init__(self, call: grpc.aio.StreamStreamCall[ReadRequest, Part], request: ReadRequest) -> None:
        self.peer = request.boot_id
        self._call, self._request = call, request
        self._complete = False

    async def parts(self) -> AsyncIterator[Part]:
        with raise_from_status():
            await self._call.write(self._request)
            while not self._complete and isinstance(part := await self._call.read(), Part):
                self._complete = part.HasField("cursor")
                yield part
                if part.ahead:
                    await self._call.write(ReadRequest())

    async def confirm(self) -> None:
        await self._answer(ReadRequest())

    async def reject(self) -> None:
        if self._complete:  # Until then the source is not listening.
            with suppress(MoveError):
                await self._answer(ReadRequest(damaged=True))

    async def _answer(self, answer: ReadRequest) -> None:
        with raise_from_status():
            await self._call.write(answer)
            await self._call.read()  # Raises unless the status is OK.


class StoreDestination:
    def __init__(
        self, call: grpc.aio.StreamStreamCall[WriteRequest, Claim], peer: str, heading: WriteRequest
    ) -> None:
        """Every message repeats `heading`."""
        self.peer = peer
        self._call, self._heading = call, heading

    async def claim(self, part: Part) -> Mapping[int, int]:
        return await self._ask(WriteRequest(part=part))

    def landed(self) -> None:
        pass

    async def commit(self, cursor: Cursor) -> None:
        await self._ask(WriteRequest(commit=Ack()))

    async def _ask(self, request: WriteRequest) -> Mapping[int, int]:
        request.MergeFrom(self._heading)
        with raise_from_status():
            await self._call.write(request)
            claim = await self._call.read()
        if not isinstance(claim, Claim):
            raise MoveError("the store ended the call")
        return claim.rows
