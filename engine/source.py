"""An engine's pool as the source of a request's move."""

from collections.abc import AsyncIterator

from vllm.v1.request import RequestStatus

from baton.v1.transfer_pb2 import Block, Cursor, Part
from engine.core import settled
from engine.resident import Resident
from kvtransfer.errors import MoveError
from kvtransfer.rank import Rank


class PoolSource:
    """Offers body blocks as their steps end, and the tail once the request has paused.

    The request itself is the pin: its blocks stay until it leaves.
    """

    peer = ""

    def __init__(self, resident: Resident, ranks: Rank) -> None:
        self._resident, self._ranks = resident, ranks
        self._engine, self._request = resident.engine, resident.request
        self._departures: int | None = None
        self._first_seen: int | None = None
        self._offered = 0

    async def parts(self) -> AsyncIterator[Part]:
        body: list[Block] = []
        while True:
            part = await self._ranks.checksum(await self._engine.until(self._next_part))
            body += (block for block in part.blocks if block.name)
            self._resident.body = body
            yield part
            if part.HasField("cursor"):
                return

    async def confirm(self) -> None:
        self._check()

    async def reject(self) -> None:
        """The checksums were fresh, so the fault is not in this pool."""

    def _check(self) -> None:
        if self._request.is_finished() or self._resident.departures != self._departures:
            raise MoveError("the request has left its source")

    def _next_part(self) -> Part | None:
        request, layout = self._request, self._engine.layout
        if self._departures is None:
            self._departures = self._resident.departures
        self._check()
        if request.status != RequestStatus.RUNNING:
            return None
        position = settled(request)
        if self._first_seen is None:
            self._first_seen = position
        # A prefix hit counts as computed at once, though another request's step may still be writing it.
        if request.num_in_flight_tokens and position == self._first_seen:
            return None
        names = self._resident.names(position)
        body = range(self._offered, len(names))
        part = Part(blocks=self._blocks(layout.body_group, body))
        for block in part.blocks:
            block.name = names[block.index]
        self._offered = len(names)
        if self._engine.is_paused(request) and not request.num_in_flight_tokens:
            part.cursor.CopyFrom(Cursor(position=position, next_token=request.all_token_ids[position]))
            for number, group in enumerate(layout.groups):
                live = group.live(position)
                part.blocks.extend(self._blocks(number, live if group.reach_tokens else live[len(names) :]))
        return part if part.blocks or part.HasField("cursor") else None

    def _blocks(self, group: int, indexes: range) -> list[Block]:
        rows = self._engine.pool.rows(self._request.request_id, group, indexes)
        return [Block(group=group, index=index, row=row) for index, row in zip(indexes, rows, strict=True)]
