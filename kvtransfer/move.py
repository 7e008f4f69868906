"""The one operation: move a snapshot, leaving out the body blocks that are already there.

1. The source offers blocks as they become final, each with its checksum. It keeps them pinned.
2. The destination claims those that it lacks, and says where they go.
3. The ranks copy them. What enters a pool is checked where it landed.
4. After the last part, the source confirms that its pins held throughout.
5. Only then does the destination commit. Before that, only body blocks that have passed their
   check may be read, by other requests.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Protocol

from baton.v1.transfer_pb2 import CopyJob, Cursor, Part
from kvtransfer.errors import DamagedError, MoveError
from kvtransfer.rank import Rank


class Source(Protocol):
    # The boot id of its place. Empty for this worker's own pool.
    peer: str

    def parts(self) -> AsyncIterator[Part]:
        """Ends after the part that has the cursor."""

    async def confirm(self) -> None:
        """Raise MoveError unless the blocks have been pinned since they were offered."""

    async def reject(self) -> None:
        """Learn that the offered bytes fail their checksums."""


class Destination(Protocol):
    peer: str

    async def claim(self, part: Part) -> Mapping[int, int]:
        """From position in the part to row here, for the blocks that are not here yet."""

    def landed(self) -> None:
        """All that it has claimed has been copied."""

    async def commit(self, cursor: Cursor) -> None: ...


async def move(source: Source, destination: Destination, ranks: Rank) -> None:
    """One side is the pool of `ranks`. After any outcome, no byte of this move can still land."""
    async for part in source.parts():
        if rows := await destination.claim(part):
            job = CopyJob(
                peer=source.peer or destination.peer,
                outward=not source.peer,
                blocks=[part.blocks[position] for position in rows],
                rows=rows.values(),
            )
            try:
                await uninterrupted(ranks.copy(job))
            except DamagedError:
                await source.reject()
                raise
            destination.landed()
        if part.HasField("cursor"):
            await source.confirm()
            await destination.commit(part.cursor)
            return
    raise MoveError("the snapshot ended without its tail")


async def uninterrupted(work: Awaitable[None]) -> None:
    """Hold back a cancellation until the work has ended."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                continue
        task.exception()  # The cancellation outranks it.
        raise
