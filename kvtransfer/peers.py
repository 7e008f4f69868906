"""Other places, as a worker sees them: attached on first use and let go when they die."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from baton.rpc import internal_channel
from baton.v1.transfer_pb2 import ReadRequest, Region, WatchRequest, WriteRequest
from baton.v1.transfer_pb2_grpc import PlaceServiceStub, StoreServiceStub
from kvtransfer.arena import is_local_store
from kvtransfer.errors import MoveError
from kvtransfer.rank import Rank
from kvtransfer.remote import RemoteSource, StoreDestination
from kvtransfer.status import raise_from_status

logger = logging.getLogger(__name__)


class _Peer:
    def __init__(self, address: str) -> None:
        self.channel = internal_channel(address)
        self.place = PlaceServiceStub(self.channel)
        self.store = StoreServiceStub(self.channel)
        self.region: Region | None = None
        self.problem = ""
        self.answered = asyncio.Event()
        self.users = 0
        self.unused = asyncio.Event()


class Peers:
    def __init__(self, ranks: Rank, row_bytes: int) -> None:
        self._ranks, self._row_bytes = ranks, row_bytes
        self._peers: dict[str, _Peer] = {}
        # A place that was only out of reach is attached again, perhaps before its old readers have ended.
        self._attachments = Counter[str]()
        self._attaching = asyncio.Lock()
        self._watches: set[asyncio.Task[None]] = set()

    async def attach(self, address: str) -> None:
        """Pay now for what the first move would."""
        async with self._use(address):
            pass

    @asynccontextmanager
    async def read(self, address: str, snapshot: str, known_tokens: int = 0) -> AsyncIterator[RemoteSource]:
        """A snapshot that the place at `address` keeps pinned until the context ends."""
        async with self._use(address) as (peer, region):
            call = peer.place.Read()
            request = ReadRequest(snapshot=snapshot, boot_id=region.boot_id, known_tokens=known_tokens)
            try:
                yield RemoteSource(call, request)
            finally:
                call.cancel()

    @asynccontextmanager
    async def write(
        self, address: str, snapshot: str, checkpoint: bool = False, prefix: bool = False
    ) -> AsyncIterator[StoreDestination]:
        """Room in this node's store. Only a checkpoint or a prefix outlasts the context."""
        async with self._use(address) as (peer, region):
            call = peer.store.Write()
            heading = WriteRequest(
                snapshot=snapshot, row_bytes=self._row_bytes, checkpoint=checkpoint, prefix=prefix
            )
            try:
                yield StoreDestination(call, region.boot_id, heading)
            finally:
                call.cancel()

    @asynccontextmanager
    async def _use(self, address: str) -> AsyncIterator[tuple[_Peer, Region]]:
        if (peer := self._peers.get(address)) is None:
            peer = self._peers[address] = _Peer(address)
            watch = asyncio.create_task(self._watch(address, peer))
            self._watches.add(watch)
            watch.add_done_callback(self._watches.discard)
        peer.users += 1
        peer.unused.clear()
        try:
            await peer.answered.wait()
            if peer.problem or not peer.region:
                raise MoveError(f"cannot reach {address}: {peer.problem}")
            yield peer, peer.region
        finally:
            peer.users -= 1
            if not peer.users:
                peer.unused.set()

    async def _watch(self, address: str, peer: _Peer) -> None:
        try:
            with raise_from_status():
                async for region in peer.place.Watch(WatchRequest()):
                    peer.region = region
                    self._attachments[region.boot_id] += 1
                    async with self._attaching:
                        await self._ranks.attach(region)
                    peer.answered.set()
            peer.problem = "it has stopped"
        except Exception as error:
            peer.problem = str(error) or repr(error)
        logger.warning("Lost the place at %s: %s", address, peer.problem)
        del self._peers[address]
        was_mapped = peer.answered.is_set() and peer.region and is_local_store(peer.region)
        peer.answered.set()
        if was_mapped:  # Mapping a store stalls the GPU, so keep one that is still there.
            with suppress(MoveError):
                await self.attach(address)
        await peer.unused.wait()
        await peer.channel.close()
        if peer.region:
            async with self._attaching:
                self._attachments -= Counter([peer.region.boot_id])
                if not self._attachments[peer.region.boot_id]:
                    with suppress(MoveError):  # NIXL drops a dead peer by itself if a transfer meets it.
                        await self._ranks.detach(peer.region)
