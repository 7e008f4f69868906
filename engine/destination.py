"""An engine's pool as the destination of a request's move."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from baton.v1.transfer_pb2 import Block, Cursor, Part
from engine.resident import Resident
from kvtransfer.errors import MoveError
from kvtransfer.names import copy_name


class PoolDestination:
    """Blocks for a snapshot. vLLM's scheduler sees the request only after the commit."""

    peer = ""

    def __init__(self, resident: Resident, counters: Counter[str], prefill_only: bool = False) -> None:
        self._resident, self._counters, self._prefill_only = resident, counters, prefill_only
        self._engine, self._request = resident.engine, resident.request
        self._position: int | None = None
        self._names: list[bytes] = []
        self._missing: dict[tuple[int, int], int] = {}
        self._body: list[Block] = []
        self._bytes = 0
        # Hears of the body blocks that other requests can now share.
        self.on_body: Callable[[list[bytes]], None] = lambda names: None

    async def allocate(self, position: int, tail: bool = True) -> list[int]:
        """Take the blocks of a snapshot at `position`, or only the body of one at least that far.

        What is left waits for the cursor. Returns the rows of the full body blocks, which other requests
        may hold too.
        """
        self._names = self._resident.names(position)
        if tail:
            self._position = position
        else:
            position = len(self._names) * self._engine.layout.block_tokens
        rows = await self._engine.until(partial(self._allocate, position, tail))
        body = self._engine.layout.body_group
        self.on_body([name for index, name in enumerate(self._names) if (body, index) not in self._missing])
        return rows

    async def claim(self, part: Part) -> Mapping[int, int]:
        if part.HasField("cursor"):
            await self._reach(part.cursor)
        rows = {}
        for position, block in enumerate(part.blocks):
            if block.name and self._names[block.index : block.index + 1] != [block.name]:
                raise MoveError("the snapshot is of other tokens or another model")
            if (row := self._missing.pop((block.group, block.index), None)) is not None:
                rows[position] = row
                self._bytes += self._engine.layout.groups[block.group].width_bytes
                if block.name:
                    self._body.append(landed := Block())
                    landed.CopyFrom(block)
                    landed.row = row
        return rows

    def landed(self) -> None:
        body, self._body = self._body, []
        if body:
            self._engine.submit(partial(self._engine.pool.publish, body))
            self.on_body([block.name for block in body])

    async def commit(self, cursor: Cursor) -> None:
        if self._missing or cursor.position != self._position:
            raise MoveError(f"the snapshot at {cursor.position} is not the whole one at {self._position}")
        await self._resident.replay_grammar()
        self._engine.submit(partial(self._resident.run_from, cursor.position, self._prefill_only))
        self._counters["transfer_bytes"] += self._bytes

    async def _reach(self, cursor: Cursor) -> None:
        if cursor.token_ids:
            self._request.append_output_token_ids(list(cursor.token_ids))
        # Only a prefill worker may start behind the last token.
        behind = self._request.num_tokens - 1 - cursor.position
        if behind < 0 or (behind and not self._prefill_only):
            raise MoveError(f"the snapshot at {cursor.position} is {behind} tokens behind the request")
        if self._position is None:
            await self.allocate(cursor.position)

    def _allocate(self, position: int, tail: bool) -> list[int] | None:
        pool, layout, request_id = self._engine.pool, self._engine.layout, self._request.request_id
        wanted = [copy_name(block) for block in self._resident.body] or self._names
        if (present := pool.allocate(request_id, position, wanted, tail)) is None:
            return None
        for number in range(len(layout.groups)) if tail else [layout.body_group]:
            indexes = layout.groups[number].live(position)[present if number == layout.body_group else 0 :]
            for index, row in zip(indexes, pool.rows(request_id, number, indexes), strict=True):
                self._missing[number, index] = row
        return pool.rows(request_id, layout.body_group, range(len(self._names)))
