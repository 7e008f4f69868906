"""Keeps a router's index in step with the places that hold prefixes."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

import grpc

from baton.rpc import internal_channel
from baton.v1.transfer_pb2 import WatchRequest
from baton.v1.transfer_pb2_grpc import PlaceServiceStub
from router.index import PrefixIndex
from router.link import Link
from router.links import REOPEN_S


class Catalogs:
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}

    def follow(self, links: Iterable[Link]) -> None:
        """The live prefill workers, known by their ids, and all stores, known by their addresses."""
        live = [link for link in links if link.alive]
        places = {(link.info.id, link.address) for link in live if link.info.role == "prefill"}
        places.update((store, store) for link in live for store in link.load.stores)
        for place in self._tasks.keys() - places:
            self._tasks.pop(place).cancel()
        for place in places - self._tasks.keys():
            self._tasks[place] = asyncio.create_task(self._follow(*place))

    async def _follow(self, place: str, address: str) -> None:
        while True:
            try:
                with suppress(grpc.aio.AioRpcError):
                    async with internal_channel(address) as channel:
                        async for news in PlaceServiceStub(channel).Prefixes(WatchRequest()):
                            self._index.update(place, news.kept, news.dropped)
            finally:
                self._index.forget(place)
            await asyncio.sleep(REOPEN_S)
