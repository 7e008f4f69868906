"""An engine's pool as the source of a request's move."""

from collections.abc import AsyncIterator, Callable

from vllm.v1.request import RequestStatus

from baton.v1.transfer_pb2 import Block, Cursor, Part
from engine.core import NEVER, settled
from engine.resident import Resident
from kvtransfer.errors import MoveError
from kvtransfer.rank import Rank


class PoolSource:
    """Offers body blocks as their steps end, and the tail once the request has paused.

    The request itself is the pin: its blocks stay until it leaves.
    """

    peer = ""

    def __init__(self, resident: Resident, ranks: Rank, known_tokens: int = NEVER) -> None:
        self._resident, self._ranks, self._known_tokens = resident, ranks, known_tokens
        self._engine, self._request = resident.engine, resident.request
        self._departures: int | None = None
        # The body so far. It begins with the blocks whose checksums an earlier move has worked out.
        self._body: list[Block] = []
        self._offered = 0

    async def parts(self) -> AsyncIterator[Part]:
        while not (part := await self._offer(self._next_part)).HasField("cursor"):
            yield part
        yield part

    async def confirm(self) -> None:
        self._check()

    async def reject(self) -> None:
        self._resident.body = []

    async def _offer(self, attempt: Callable[[], tuple[int, Part] | None]) -> Part:
        """`attempt` gives the number of full body blocks to reach, and the blocks that lack a checksum."""
        full_blocks, fresh = await self._engine.until(attempt)
        part = Part(blocks=self._body[self._offered : full_blocks])
        part.MergeFrom(fresh := await self._ranks.checksum(fresh) if fresh.blocks else fresh)
        self._check()
        self._body = [*self._body, *(block for block in fresh.blocks if block.name)]
        self._offered = full_blocks
        self._resident.body, self._resident.body_departures = self._body, self._departures
        return part

    def _check(self) -> None:
        if self._request.is_finished() or self._resident.departures != self._departures:
            raise MoveError("the request has left its source")

    # On the engine's thread.

    def _is_running(self) -> bool:
        """Until it first is, the request may be anywhere. From then on it must stay in the pool."""
        resident = self._resident
        if self._departures is None and not resident.ended:
            if self._request.status != RequestStatus.RUNNING:
                return False
            self._departures = resident.departures
            self._body = resident.body if resident.body_departures == resident.departures else []
        self._check()
        return True

    def _next_part(self) -> tuple[int, Part] | None:
        if not self._is_running():
            return None
        request = self._request
        position = settled(request)
        if self._engine.is_paused(request) and not request.num_in_flight_tokens:
            return self._part(position, tail=True)
        position = self._within_reach(position)
        return self._part(position) if position // self._engine.layout.block_tokens > self._offered else None

    def _within_reach(self, position: int) -> int:
        """Before the cursor, a reader can check only the names of blocks that end before its last token."""
        return min(position, self._known_tokens - 1)

    def _part(self, position: int, tail: bool = False) -> tuple[int, Part]:
        layout, names = self._engine.layout, self._resident.names(position)
        part = Part(blocks=self._blocks(layout.body_group, range(len(self._body), len(names))))
        for block in part.blocks:
            block.name = names[block.index]
        if tail:
            token_ids = self._request.all_token_ids[self._known_tokens : position + 1]
            part.cursor.CopyFrom(Cursor(position=position, token_ids=token_ids))
            for number, group in enumerate(layout.groups):
                live = group.live(position)
                part.blocks.extend(self._blocks(number, live if group.reach_tokens else live[len(names) :]))
        return len(names), part

    def _blocks(self, group: int, indexes: range) -> list[Block]:
        rows = self._engine.pool.rows(self._request.request_id, group, indexes)
        return [Block(group=group, index=index, row=row) for index, row in zip(indexes, rows, strict=True)]
