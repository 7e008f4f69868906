"""Body blocks on their way into the pool, so that requests which arrive together share them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress

# The other request's prompt may be far from computed. Sharing is not worth a long pause.
MAX_WAIT_S = 2


class Arrivals:
    def __init__(self) -> None:
        # By name, the load that brings it. Its event is set when it has brought more.
        self._coming: dict[bytes, asyncio.Event] = {}

    @asynccontextmanager
    async def expect(self, names: Sequence[bytes]) -> AsyncIterator[Callable[[Iterable[bytes]], None]]:
        """Waits for those that others are loading. Yields what to call with those that are in the pool."""
        coming, own = self._coming, asyncio.Event()

        def arrived(names: Iterable[bytes]) -> None:
            for name in names:
                if coming.get(name) is own:
                    del coming[name]
            own.set()
            own.clear()

        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_WAIT_S):
                while other := next(filter(None, map(coming.get, names)), None):
                    await other.wait()
        for name in names:
            coming.setdefault(name, own)
        try:
            yield arrived
        finally:
            arrived(names)
