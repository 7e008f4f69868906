"""Checkpoints: copied to the node's store while the stream runs, and from there to another node.

The latest is also a prefix in that store, and stays one, so the next turn of a conversation starts from it.
"""

import asyncio
import logging
from contextlib import suppress

from baton.v1 import worker_pb2 as pb
from engine.boundary import MAX_PIN_S, Boundary
from engine.job import Job
from engine.worker import Worker
from kvtransfer.errors import MoveError, StoreFullError
from kvtransfer.keepers import Keepers
from kvtransfer.move import move
from kvtransfer.names import checkpoint_name

logger = logging.getLogger(__name__)


class Checkpoints:
    """Each is a best effort. One that fails leaves the last one in place."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._keepers = worker, Keepers(worker.engine.layout)
        self._taking: dict[Job, asyncio.Task[None]] = {}
        self._latest: dict[Job, pb.Checkpoint] = {}
        self._drops: set[asyncio.Task[None]] = set()

    def take(self, job: Job, position: int) -> None:
        """When the stream reaches `position`, unless the last one is still under way."""
        if self._worker.store and job.resident and job not in self._taking and not job.start.examined:
            source = Boundary(job.resident, self._worker.ranks, position)
            task = self._taking[job] = asyncio.create_task(
                self._take(job, source, position, self._worker.store)
            )
            task.add_done_callback(lambda _: source.close())
            task.add_done_callback(lambda _: self._taking.pop(job))

    def release(self, job: Job) -> None:
        """The job has ended. Its checkpoint stays if the request may be placed again."""
        if task := self._taking.get(job):
            task.add_done_callback(lambda _: self.release(job))
            if not job.final:
                task.cancel()
            return
        latest = self._latest.pop(job, job.start.checkpoint)
        if job.final:
            self._drop(latest)

    async def _take(self, job: Job, source: Boundary, position: int, store: str) -> None:
        worker, name = self._worker, checkpoint_name(job.ticket)
        try:
            await source.ready
            writing = worker.peers.write(store, name, checkpoint=True, prefix=worker.engine.pool.is_caching)
            async with asyncio.timeout(MAX_PIN_S), writing as destination:
                await move(source, destination, worker.ranks)
            source.close()
            worker.counters["checkpoints"] += 1
            self._announce(job, position, [store])
            if (backup := worker.backup_store) and not job.final:
                await self._keepers.copy(name, store, backup)
                self._announce(job, position, [store, backup])
        except (MoveError, TimeoutError) as error:
            if job.final:
                return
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
