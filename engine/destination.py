"""An engine's pool as the destination of a request's move."""

from collections import Counter
from collections.abc import Mapping

from vllm.v1.request import RequestStatus

from baton.v1.transfer_pb2 import Block, Cursor, Part
from engine.resident import Resident
from kvtransfer.errors import MoveError
from kvtransfer.names import copy_name


class PoolDestination:
    """Blocks for a snapshot at `position`. vLLM's scheduler sees the request only after the commit."""

    peer = ""

    def __init__(self, resident: Resident, position: int, counters: Counter[str]) -> None:
        self._resident, self._position, self._counters = resident, position, counters
        self._engine, self._request = resident.engine, resident.request
        self._names = resident.names(position)
        self._missing: dict[tuple[int, int], int] = {}
        self._body: list[Block] = []
        self._bytes = 0

    async def allocate(self) -> list[int]:
        """Returns the rows of its full body blocks, which other requests may hold too."""
        return await self._engine.until(self._allocate)

    async def claim(self, part: Part) -> Mapping[int, int]:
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

    async def commit(self, cursor: Cursor) -> None:
        if self._missing or cursor.position != self._position:
            raise MoveError(f"the snapshot at {cursor.position} is not the whole one at {self._position}")
        request = self._request
        if request.num_tokens == cursor.position:
            request.append_output_token_ids(cursor.next_token)
        await self._resident.replay_grammar()

        def start() -> None:
            self._engine.pool.publish(self._body)
            request.status, request.prefill_stats = RequestStatus.WAITING, None
            request.num_computed_tokens = cursor.position
            self._engine.run(request)

        self._engine.submit(start)
        self._counters["transfer_bytes"] += self._bytes

    def _allocate(self) -> list[int] | None:
        pool, layout, request_id = self._engine.pool, self._engine.layout, self._request.request_id
        wanted = [copy_name(block) for block in self._resident.body] or self._names
        if (shared := pool.allocate(request_id, self._position, wanted)) is None:
            return None
        for number, group in enumerate(layout.groups):
            indexes = group.live(self._position)[shared if number == layout.body_group else 0 :]
            for index, row in zip(indexes, pool.rows(request_id, number, indexes), strict=True):
                self._missing[number, index] = row
        return pool.rows(request_id, layout.body_group, range(len(self._names)))
