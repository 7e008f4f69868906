"""A node's store: snapshots in shared host memory, in a process that outlives the engines.

Workers of its node map its memory and copy for themselves; other nodes read through its NIXL agent.
Checksums travel with the blocks and are checked when they re-enter a pool, which covers the way in,
the stay and the way out.
"""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import grpc

from baton.rpc import LoopThread, internal_server
from baton.v1.transfer_pb2 import Ack, Claim, Cursor, DropRequest, FetchRequest, Part, WriteRequest
from baton.v1.transfer_pb2_grpc import (
    StoreServiceServicer,
    add_PlaceServiceServicer_to_server,
    add_StoreServiceServicer_to_server,
)
from kvtransfer.agent import Agent
from kvtransfer.arena import create_arena, node_id
from kvtransfer.catalog import Catalog
from kvtransfer.errors import MoveError
from kvtransfer.layout import Group, Layout
from kvtransfer.memory import HostMemory
from kvtransfer.move import move
from kvtransfer.names import last_block, prefix_named
from kvtransfer.peers import Peers
from kvtransfer.place import PlaceService
from kvtransfer.rank import LocalRank
from kvtransfer.shelf import Shelf
from kvtransfer.status import status_from_error

Context = grpc.aio.ServicerContext[Any, Any]


class _Stored:
    """A hold on a snapshot's rows, as either side of a move."""

    peer = ""

    def __init__(
        self,
        shelf: Shelf,
        name: str,
        checkpoint: bool = False,
        prefix: bool = False,
        part: Part | None = None,
    ) -> None:
        self._shelf, self._name, self._checkpoint, self._prefix = shelf, name, checkpoint, prefix
        self.is_retraction = not checkpoint and not prefix
        self.part = part or Part()
        self._rows = [block.row for block in self.part.blocks]
        shelf.hold(self._rows)

    def close(self) -> None:
        self._shelf.release(self._rows)

    async def claim(self, part: Part) -> dict[int, int]:
        rows, fresh = self._shelf.claim(part.blocks, math.inf if self.is_retraction else time.monotonic())
        self.part.MergeFrom(part)
        for block, row in zip(self.part.blocks[len(self._rows) :], rows, strict=True):
            block.row = row
        self._rows += rows
        return fresh

    def landed(self) -> None:
        pass

    async def commit(self, cursor: Cursor) -> None:
        self._shelf.publish(self.part.blocks)
        if self._checkpoint:
            self._shelf.keep(self._name, self.part, time.monotonic())
        if self._prefix:
            self._shelf.keep_prefix(self.part, self._name if self._checkpoint else "")

    async def parts(self) -> AsyncIterator[Part]:
        yield self.part

    async def confirm(self) -> None:
        """A reader's hold cannot lapse."""

    async def reject(self) -> None:
        self._shelf.forget(self._rows)
        self._shelf.drop(self._name)
        self._shelf.drop_prefix(last_block(self.part))


class Store(StoreServiceServicer):
    def __init__(self, size_bytes: int, host: str) -> None:
        self._arena, path = create_arena(size_bytes)
        self._agent = Agent(self._arena.ctypes.data, size_bytes)
        self._agent.region.path, self._agent.region.node = path, node_id()
        # Rows are as large as the workers' blocks, which the first of them tells us.
        self._row_bytes, self._shelf = 0, Shelf(0)
        self._catalog = Catalog()
        self._reader: tuple[LocalRank, Peers] | None = None
        self._retracted: dict[str, Part] = {}
        self._thread = LoopThread("store")
        self.address = self._thread.run(self._start(host))

    async def _start(self, host: str) -> str:
        self._server, address = internal_server(host)
        add_StoreServiceServicer_to_server(self, self._server)
        place = PlaceService(self._agent.region, self._pin, self._catalog)
        add_PlaceServiceServicer_to_server(place, self._server)
        await self._server.start()
        return address

    async def Write(self, requests: object, context: Context) -> None:  # type: ignore[override]
        if not isinstance(request := await context.read(), WriteRequest):
            return
        name = request.snapshot
        async with status_from_error(context):
            stored = self._receive(name, request.row_bytes, request.checkpoint, request.prefix)
            try:
                while isinstance(request, WriteRequest):
                    if request.HasField("commit"):
                        await stored.commit(stored.part.cursor)
                        if stored.is_retraction:
                            self._retracted[name] = stored.part
                    await context.write(Claim(rows=await stored.claim(request.part)))
                    request = await context.read()
            finally:
                stored.close()
                if self._retracted.get(name) is stored.part:  # Else a newer one has taken its name.
                    del self._retracted[name]

    async def Fetch(self, request: FetchRequest, context: Context) -> Ack:
        async with status_from_error(context):
            with closing(self._receive(request.snapshot, request.row_bytes, checkpoint=True)) as stored:
                rank, peers = self._reader = self._reader or self._make_reader(request)
                async with peers.read(request.source, request.snapshot) as source:
                    await move(source, stored, rank)
        return Ack()

    async def Drop(self, request: DropRequest, context: Context) -> Ack:
        self._shelf.drop(request.snapshot)
        return Ack()

    @asynccontextmanager
    async def _pin(self, name: str, known_tokens: int) -> AsyncIterator[_Stored]:
        shelf = self._shelf
        if not (
            part := self._retracted.get(name) or shelf.checkpoint(name) or shelf.prefix(prefix_named(name))
        ):
            raise MoveError("the store has no such snapshot")
        with closing(_Stored(shelf, name, part=part)) as stored:
            yield stored

    def _receive(self, name: str, row_bytes: int, checkpoint: bool, prefix: bool = False) -> _Stored:
        if not self._row_bytes:
            self._row_bytes, self._shelf = (
                row_bytes,
                Shelf(self._arena.nbytes // row_bytes, self._catalog.update),
            )
        if row_bytes != self._row_bytes:
            raise MoveError(f"the store holds blocks of {self._row_bytes:,} bytes, not {row_bytes:,}")
        return _Stored(self._shelf, name, checkpoint, prefix)

    def _make_reader(self, request: FetchRequest) -> tuple[LocalRank, Peers]:
        size = request.row_bytes
        layout = Layout(
            size,
            tuple(
                Group(g.block_tokens, g.reach_tokens, g.width_bytes, g.stride_tokens) for g in request.groups
            ),
        )
        rows = self._arena[: self._arena.nbytes // size * size].reshape(-1, size)
        rank = LocalRank(HostMemory(rows), layout, self._agent)
        return rank, Peers(rank, size)
