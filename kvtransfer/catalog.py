"""The prefixes that a place holds, as it tells the routers."""

import asyncio
from collections.abc import AsyncGenerator

from baton.v1.transfer_pb2 import PrefixNews


class Catalog:
    def __init__(self) -> None:
        self.names: set[bytes] = set()
        # For each reader, the names that it has a wrong idea of. That bounds what a stalled one costs.
        self._readers: dict[asyncio.Event, set[bytes]] = {}

    def update(self, name: bytes, kept: bool) -> None:
        if kept != (name in self.names):
            self.names ^= {name}
            for news, changed in self._readers.items():
                changed ^= {name}
                news.set()

    async def follow(self) -> AsyncGenerator[PrefixNews, None]:
        news = asyncio.Event()
        changed = self._readers[news] = set(self.names)
        try:
            while True:
                news.clear()
                message = PrefixNews(kept=changed & self.names, dropped=changed - self.names)
                changed.clear()
                yield message
                await news.wait()
        finally:
            del self._readers[news]
