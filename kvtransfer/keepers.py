"""Orders to the stores that keep a decoder's checkpoints. No cache byte passes through the caller."""

import dataclasses
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from baton.rpc import internal_channel
from baton.v1.transfer_pb2 import CacheGroup, DropRequest, FetchRequest
from baton.v1.transfer_pb2_grpc import StoreServiceStub
from kvtransfer.errors import MoveError, StoreFullError
from kvtransfer.layout import Layout
from kvtransfer.status import raise_from_status

TIMEOUT_S = 30


class Keepers:
    def __init__(self, layout: Layout) -> None:
        self._row_bytes = layout.row_bytes
        self._groups = [CacheGroup(**dataclasses.asdict(group)) for group in layout.groups]
        self._stubs: dict[str, StoreServiceStub] = {}

    async def copy(self, snapshot: str, source: str, destination: str) -> None:
        request = FetchRequest(
            snapshot=snapshot, source=source, row_bytes=self._row_bytes, groups=self._groups
        )
        async with self._stub(destination) as stub:
            await stub.Fetch(request, timeout=TIMEOUT_S)

    async def drop(self, snapshot: str, address: str) -> None:
        async with self._stub(address) as stub:
            await stub.Drop(DropRequest(snapshot=snapshot), timeout=TIMEOUT_S)

    @asynccontextmanager
    async def _stub(self, address: str) -> AsyncIterator[Any]:
        if address not in self._stubs:
            self._stubs[address] = StoreServiceStub(internal_channel(address))
        try:
            with raise_from_status():
                yield self._stubs[address]
        except MoveError as error:
            if not isinstance(error, StoreFullError):  # It may be gone for good.
                self._stubs.pop(address, None)
            raise
