"""One rank's copy of a pool, and the work that moves do on it, off the engine's thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from baton.v1.transfer_pb2 import CopyJob, Part, Region
from kvtransfer.agent import Agent
from kvtransfer.arena import is_local_store, map_arena
from kvtransfer.errors import DamagedError, MoveError
from kvtransfer.layout import Layout
from kvtransfer.memory import Bytes, PoolMemory

# Threads start on demand. A read from a frozen peer holds one, and must not hold up the others.
MAX_THREADS = 1024


class Rank(Protocol):
    async def attach(self, place: Region) -> None:
        """Connect to a place, or map it if it is this node's store."""

    async def detach(self, place: Region) -> None:
        """Let go of a place's memory. No copy may be using it."""

    async def copy(self, job: CopyJob) -> None:
        """Copy blocks. Those that enter the pool are checked where they landed."""

    async def checksum(self, part: Part) -> Part:
        """The part with its blocks' checksums filled in."""


class LocalRank:
    def __init__(self, memory: PoolMemory, layout: Layout, agent: Agent | None = None) -> None:
        """`agent`, if given, has the memory registered."""
        self._memory, self._layout = memory, layout
        self._agent = agent or Agent(memory.address, memory.size_bytes, memory.gpu)
        self._threads = ThreadPoolExecutor(MAX_THREADS, "rank", initializer=memory.enter_thread)
        self._remote: dict[str, Region] = {}
        # Between a GPU and its own host, a plain copy is over ten times as fast as UCX.
        self._mapped: dict[str, Bytes] = {}
        self.region = self._agent.region

    async def attach(self, place: Region) -> None:
        await self._in_thread(self._attach, place)

    async def detach(self, place: Region) -> None:
        await self._in_thread(self._detach, place)

    async def copy(self, job: CopyJob) -> None:
        await self._in_thread(self._copy, job)

    async def checksum(self, part: Part) -> Part:
        blocks = [(block.row, self._layout.groups[block.group].width_bytes) for block in part.blocks]
        for block, checksum in zip(
            part.blocks, await self._in_thread(self._memory.checksums, blocks), strict=True
        ):
            block.checksum = checksum
        return part

    async def _in_thread[T](self, function: Callable[..., T], argument: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, argument)

    def _attach(self, place: Region) -> None:
        if place.boot_id in self._mapped or place.boot_id in self._remote:
            return
        if is_local_store(place):
            arena = map_arena(place)
            self._memory.pin(arena)
            self._mapped[place.boot_id] = arena
        else:
            self._agent.connect(place)
            self._remote[place.boot_id] = place

    def _detach(self, place: Region) -> None:
        if (arena := self._mapped.pop(place.boot_id, None)) is not None:
            self._memory.unpin(arena)
        elif self._remote.pop(place.boot_id, None):
            self._agent.disconnect(place)

    def _copy(self, job: CopyJob) -> None:
        pairs = list(zip(job.blocks, job.rows, strict=True))
        spans = self._layout.spans((block.row, row, block.group) for block, row in pairs)
        if job.peer in self._mapped:
            self._memory.copy(self._mapped[job.peer], spans, job.outward)
        elif job.outward:
            raise MoveError("only this node's store can be written to")
        else:
            self._agent.read(self._remote[job.peer], spans)
        if job.outward:
            return
        landed = [(row, self._layout.groups[block.group].width_bytes) for block, row in pairs]
        for block, checksum in zip(job.blocks, self._memory.checksums(landed), strict=True):
            if checksum != block.checksum:
                raise DamagedError(f"block {block.index} of cache group {block.group} fails its checksum")
