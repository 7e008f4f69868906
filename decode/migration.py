"""A running stream as the source of a move to another decoder."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from baton.v1.transfer_pb2 import Part
from engine.core import settled
from engine.resident import Resident
from engine.source import PoolSource
from kvtransfer.errors import MoveError
from kvtransfer.rank import Rank

# A reader that takes longer over the tail loses it, and the stream goes on where it is.
MAX_PAUSE_S = 2


@asynccontextmanager
async def emigrate(resident: Resident, ranks: Rank, known_tokens: int) -> AsyncIterator[PoolSource]:
    """After a whole read the request stays paused: its reader continues it. After any other it runs on."""
    limit = asyncio.timeout(None)
    source = _Emigrant(resident, ranks, known_tokens, limit)
    try:
        async with limit:
            yield source
    except BaseException as error:
        resident.resume(source)
        if isinstance(error, TimeoutError):
            raise MoveError(f"the tail was not read in {MAX_PAUSE_S} s") from None
        raise


class _Emigrant(PoolSource):
    """The body goes ahead while the stream decodes. It pauses for the tail alone."""

    def __init__(self, resident: Resident, ranks: Rank, known_tokens: int, limit: asyncio.Timeout) -> None:
        super().__init__(resident, ranks, known_tokens)
        self._limit = limit

    async def parts(self) -> AsyncIterator[Part]:
        body = await self._offer(self._known_body)
        body.ahead = True
        yield body
        self._limit.reschedule(asyncio.get_running_loop().time() + MAX_PAUSE_S)
        self._resident.pause(self)
        async for part in super().parts():
            yield part

    def _known_body(self) -> tuple[int, Part] | None:
        return self._part(self._within_reach(settled(self._request))) if self._is_running() else None
