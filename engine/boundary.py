"""Snapshots at a block boundary, as sources of a move.

There every live block is full and is never written again, so pins serve where others need a pause.
"""

from collections.abc import AsyncIterator, Sequence

from vllm.v1.request import RequestStatus

from baton.v1.transfer_pb2 import Block, Cursor, Part
from engine.core import Engine, settled
from engine.pool import Rows
from engine.resident import Resident
from kvtransfer.errors import MoveError
from kvtransfer.rank import Rank

# The policies do not count pinned blocks, so a reader that has stopped answering may not keep them long.
MAX_PIN_S = 2
_SOUND = (RequestStatus.RUNNING, RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class Pinned:
    """Wait for `ready`, and `close` it whatever happens."""

    peer = ""

    def __init__(self, engine: Engine, ranks: Rank, names: Sequence[bytes]) -> None:
        """The prefix with this body, if the pool still has it."""
        self._engine, self._ranks, self.names = engine, ranks, names
        self.rows: Rows = []
        # The body blocks whose checksums are known.
        self._body: list[Block] = []
        self.ready = engine.until(self._attempt)

    def close(self) -> None:
        self.ready.cancel()
        self._engine.submit(self._unpin)

    async def parts(self) -> AsyncIterator[Part]:
        layout, known = self._engine.layout, len(self._body)
        fresh = Part(cursor=Cursor(position=len(self.names) * layout.block_tokens))
        for number, group in enumerate(layout.groups):
            blocks = list(zip(group.live(fresh.cursor.position), self.rows[number], strict=True))
            for index, row in blocks if group.reach_tokens else blocks[known:]:
                name = b"" if group.reach_tokens else self.names[index]
                fresh.blocks.add(group=number, index=index, row=row, name=name)
        part = Part(blocks=self._body)
        part.MergeFrom(fresh := await self._ranks.checksum(fresh))
        self._offered([*self._body, *(block for block in fresh.blocks if block.name)])
        yield part

    async def confirm(self) -> None:
        """Its pins cannot lapse."""

    async def reject(self) -> None:
        """The next reader gets new checksums."""

    def _offered(self, body: list[Block]) -> None:
        pass

    # On the engine's thread.

    def _attempt(self) -> bool | None:
        pool = self._engine.pool
        rows = pool.find_prefix(self.names)
        if not rows or len(rows[self._engine.layout.body_group]) < len(self.names):
            raise MoveError("the pool has no such prefix")
        pool.pin(rows)
        self.rows = rows
        return True

    def _unpin(self) -> None:
        self._engine.pool.unpin(self.rows)
        self.rows = []


class Boundary(Pinned):
    """A request's snapshot, caught as it passes a position. It outlasts the request."""

    def __init__(self, resident: Resident, ranks: Rank, position: int) -> None:
        self._resident, self._position = resident, position
        self._departures = resident.departures
        self._error: MoveError | None = None
        super().__init__(resident.engine, ranks, ())
        resident.engine.pinners.add(self._pin)

    def close(self) -> None:
        self._engine.pinners.discard(self._pin)
        super().close()

    def _offered(self, body: list[Block]) -> None:
        resident = self._resident
        stale = resident.body_departures != self._departures
        if resident.departures == self._departures and (stale or len(body) > len(resident.body)):
            resident.body, resident.body_departures = body, self._departures

    # On the engine's thread.

    def _pin(self) -> None:
        request = self._resident.request
        if self.rows or self._error or request.status != RequestStatus.RUNNING:
            return
        try:
            self.rows = self._engine.pool.live_rows(request.request_id, self._position) or []
        except MoveError as error:
            self._error = error
        self._engine.pool.pin(self.rows)
        self._departures = self._resident.departures

    def _attempt(self) -> bool | None:
        resident, request = self._resident, self._resident.request
        if resident.departures != self._departures:  # It will come back to other rows, if at all.
            self._unpin()
        self._pin()
        if self._error or resident.ended:
            raise self._error or MoveError("the request has ended")
        if not self.rows or request.status not in _SOUND or settled(request) < self._position:
            return None
        self.names = resident.names(self._position)
        if resident.body_departures == resident.departures:
            self._body = resident.body[: len(self.names)]
        return True
