"""Checkpoints: copied to the node's store while the stream runs, and from there to another node."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import closing, suppress

from vllm.v1.request import RequestStatus

from baton.v1 import worker_pb2 as pb
from baton.v1.transfer_pb2 import Part
from engine.core import settled
from engine.job import Job
from engine.resident import Resident
from engine.source import PoolSource
from engine.worker import Worker
from kvtransfer.errors import MoveError, StoreFullError
from kvtransfer.keepers import Keepers
from kvtransfer.move import move
from kvtransfer.names import checkpoint_name
from kvtransfer.rank import Rank

logger = logging.getLogger(__name__)

# The policy does not count pinned blocks, so a store that has stopped answering may not keep them long.
MAX_PIN_S = 2


class Checkpoints:
    """Each is a best effort. One that fails leaves the last one in place."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._keepers = worker, Keepers(worker.engine.layout)
        self._taking: dict[Job, asyncio.Task[None]] = {}
        self._latest: dict[Job, pb.Checkpoint] = {}
        self._drops: set[asyncio.Task[None]] = set()

    def take(self, job: Job, position: int) -> None:
        """When the stream reaches `position`, unless the last one is still under way."""
        if self._worker.store and job not in self._taking:
            self._taking[job] = asyncio.create_task(self._take(job, position, self._worker.store))
            self._taking[job].add_done_callback(lambda _: self._taking.pop(job))

    def release(self, job: Job) -> None:
        """The job has ended. Its checkpoint stays if the request may be placed again."""
        if task := self._taking.get(job):
            task.cancel()
        latest = self._latest.pop(job, job.start.checkpoint)
        if job.final:
            self._drop(latest)

    async def _take(self, job: Job, position: int, store: str) -> None:
        worker, name = self._worker, checkpoint_name(job.ticket)
        assert job.resident
        try:
            async with asyncio.timeout(None) as limit, worker.peers.write(store, name, True) as destination:
                with closing(_Boundary(job.resident, worker.ranks, position, limit)) as source:
                    await move(source, destination, worker.ranks)
            worker.counters["checkpoints"] += 1
            self._announce(job, position, [store])
            if backup := worker.backup_store:
                await self._keepers.copy(name, store, backup)
                self._announce(job, position, [store, backup])
        except (MoveError, TimeoutError) as error:
            worker.counters["skipped_checkpoints"] += 1
            if not isinstance(error, StoreFullError):
                logger.info("No checkpoint of %s at %d: %r", job.ticket, position, error)

    def _announce(self, job: Job, position: int, stores: list[str]) -> None:
        last = self._latest.get(job, job.start.checkpoint)
        if last.ticket == job.ticket:  # An older copy on another node is better than none.
            stores = list(dict.fromkeys([*stores, *last.stores]))
        else:
            self._drop(last)
        latest = self._latest[job] = pb.Checkpoint(ticket=job.ticket, position=position, stores=stores)
        job.tell(pb.EVENT_KIND_CHECKPOINTED, checkpoint=latest)

    def _drop(self, checkpoint: pb.Checkpoint) -> None:
        async def drop(address: str) -> None:
            with suppress(MoveError):  # It goes stale instead.
                await self._keepers.drop(checkpoint_name(checkpoint.ticket), address)

        for address in checkpoint.stores:
            self._drops.add(task := asyncio.create_task(drop(address)))
            task.add_done_callback(self._drops.discard)


class _Boundary(PoolSource):
    """At a block boundary every live block is full and never written again, so pins serve for a pause."""

    def __init__(self, resident: Resident, ranks: Rank, position: int, limit: asyncio.Timeout) -> None:
        super().__init__(resident, ranks)
        self._position, self._limit = position, limit
        self._pinned: list[int] = []

    async def parts(self) -> AsyncIterator[Part]:
        part = await self._offer(self._at_boundary)
        self._limit.reschedule(asyncio.get_running_loop().time() + MAX_PIN_S)
        yield part

    def close(self) -> None:
        self._engine.submit(lambda: self._engine.pool.unpin(self._pinned))

    def _at_boundary(self) -> tuple[int, Part] | None:
        request = self._request
        if request.status != RequestStatus.RUNNING or settled(request) < self._position:
            return None
        if settled(request) > self._position or not self._is_running():
            raise MoveError("the stream had passed the boundary")
        full_blocks, part = self._part(self._position, tail=True)
        self._pinned = [block.row for block in part.blocks if not block.name]
        self._engine.pool.pin(self._pinned)
        return full_blocks, part
