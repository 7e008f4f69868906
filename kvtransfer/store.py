"""A node's store: snapshots in shared host memory, in a process that outlives the engines.

It only keeps the books. Workers of its node map its memory and copy for themselves; other nodes
read through its NIXL agent. Checksums travel with the blocks and are checked when they re-enter a
pool, which covers the way in, the stay and the way out.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from baton.rpc import LoopThread, internal_server
from baton.v1.transfer_pb2 import Claim, Part, WriteRequest
from baton.v1.transfer_pb2_grpc import (
    StoreServiceServicer,
    add_PlaceServiceServicer_to_server,
    add_StoreServiceServicer_to_server,
)
from kvtransfer.agent import Agent
from kvtransfer.arena import create_arena, node_id
from kvtransfer.errors import MoveError
from kvtransfer.place import PlaceService
from kvtransfer.shelf import Shelf
from kvtransfer.status import status_from_error


class _Stored:
    """A snapshot on the shelf, as the source of a move."""

    peer = ""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.part = Part()
        self.rows: list[int] = []

    def extend(self, part: Part) -> dict[int, int]:
        rows, fresh = self.shelf.claim(part.blocks)
        for block, row in zip(part.blocks, rows, strict=True):
            block.row = row
        self.part.MergeFrom(part)
        self.rows += rows
        return fresh

    async def parts(self) -> AsyncIterator[Part]:
        yield self.part

    async def confirm(self) -> None:
        """A reader's hold cannot lapse."""

    async def reject(self) -> None:
        self.shelf.forget(self.rows)


class Store(StoreServiceServicer):
    def __init__(self, size_bytes: int, host: str) -> None:
        self._arena, path = create_arena(size_bytes)
        self._agent = Agent(self._arena.ctypes.data, size_bytes)
        self._agent.region.path, self._agent.region.node = path, node_id()
        # Rows are as large as the workers' blocks, which the first of them tells us.
        self._shelves: dict[int, Shelf] = {}
        self._snapshots: dict[str, _Stored] = {}
        self._thread = LoopThread("store")
        self.address = self._thread.run(self._start(host))

    async def _start(self, host: str) -> str:
        self._server, address = internal_server(host)
        add_StoreServiceServicer_to_server(self, self._server)
        add_PlaceServiceServicer_to_server(PlaceService(self._agent.region, self._pin), self._server)
        await self._server.start()
        return address

    async def Write(  # type: ignore[override]
        self, requests: AsyncIterator[WriteRequest], context: grpc.aio.ServicerContext[WriteRequest, Claim]
    ) -> None:
        name, stored = "", None
        try:
            async with status_from_error(context):
                async for request in requests:
                    name, stored = request.snapshot, stored or _Stored(self._shelf(request.row_bytes))
                    if request.HasField("commit"):
                        stored.shelf.publish(stored.part.blocks)
                        self._snapshots[name] = stored
                    await context.write(Claim(rows=stored.extend(request.part)))
        finally:
            if stored:
                stored.shelf.release(stored.rows)
                if self._snapshots.get(name) is stored:  # Else a newer one has taken its name.
                    del self._snapshots[name]

    @asynccontextmanager
    async def _pin(self, name: str) -> AsyncIterator[_Stored]:
        if (stored := self._snapshots.get(name)) is None:
            raise MoveError("the store has no such snapshot")
        stored.shelf.hold(stored.rows)
        try:
            yield stored
        finally:
            stored.shelf.release(stored.rows)

    def _shelf(self, row_bytes: int) -> Shelf:
        if not self._shelves:
            self._shelves[row_bytes] = Shelf(self._arena.nbytes // row_bytes)
        if row_bytes not in self._shelves:
            raise MoveError(
                f"the store holds blocks of {next(iter(self._shelves)):,} bytes, not {row_bytes:,}"
            )
        return self._shelves[row_bytes]
