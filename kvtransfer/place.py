"""Serves a place's snapshots to readers."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing

import grpc

from baton.v1.transfer_pb2 import Part, PrefixNews, ReadRequest, Region, WatchRequest
from baton.v1.transfer_pb2_grpc import PlaceServiceServicer
from kvtransfer.catalog import Catalog
from kvtransfer.errors import DamagedError, MoveError
from kvtransfer.move import Source
from kvtransfer.status import status_from_error

# From a snapshot's name and how many tokens its reader has. Only a whole read ends it without error.
Pin = Callable[[str, int], AbstractAsyncContextManager[Source]]


class PlaceService(PlaceServiceServicer):
    def __init__(self, region: Region, pin: Pin, catalog: Catalog) -> None:
        self._region, self._pin, self._catalog = region, pin, catalog

    async def Watch(  # type: ignore[override]
        self, request: WatchRequest, context: grpc.aio.ServicerContext[WatchRequest, Region]
    ) -> None:
        await context.write(self._region)
        await asyncio.Future()

    async def Prefixes(  # type: ignore[override]
        self, request: WatchRequest, context: grpc.aio.ServicerContext[WatchRequest, PrefixNews]
    ) -> None:
        async with aclosing(self._catalog.follow()) as changes:
            async for news in changes:
                await context.write(news)

    async def Read(  # type: ignore[override]
        self, requests: object, context: grpc.aio.ServicerContext[ReadRequest, Part]
    ) -> None:
        request = await context.read()
        if not isinstance(request, ReadRequest):
            return
        async with status_from_error(context):
            if request.boot_id != self._region.boot_id:
                raise MoveError("this place has restarted")
            async with self._pin(request.snapshot, request.known_tokens) as source:
                async for part in source.parts():
                    await context.write(part)
                    if not part.ahead and not part.HasField("cursor"):
                        continue
                    if not isinstance(answer := await context.read(), ReadRequest):
                        raise MoveError("the reader has gone")
                    if answer.damaged:
                        await source.reject()
                        raise DamagedError("the reader found damage")
                await source.confirm()
