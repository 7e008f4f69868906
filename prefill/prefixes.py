"""A prefill worker's prefixes: in its pool until the blocks are needed, and in its node's store."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

from baton.v1 import worker_pb2 as pb
from engine.boundary import MAX_PIN_S, Boundary, Pinned
from engine.job import Job
from engine.resident import Resident
from engine.worker import Worker
from kvtransfer.errors import MoveError, StoreFullError
from kvtransfer.move import move
from kvtransfer.names import prefix_name, prefixes_in
from prefill.policy import WORTH_TOKENS

logger = logging.getLogger(__name__)

# How long the copy to the store waits for the hand-off, which it would slow.
HAND_OFF_S = 0.5


class Prefixes:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._engine = worker, worker.engine
        self._loop = asyncio.get_running_loop()
        # By last block, the names of the whole body.
        self._bodies: dict[bytes, Sequence[bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def longest(self, names: Sequence[bytes]) -> int:
        """How many of these blocks the pool seems to hold as a prefix."""
        return next(prefixes_in(self._bodies, names), (0,))[0]

    def keep(self, job: Job, resident: Resident, position: int) -> None:
        """When the prompt passes `position`. Its router hears what came of it."""
        source = Boundary(resident, self._worker.ranks, position)
        self._tasks.add(task := asyncio.create_task(self._keep(job, resident, source, position)))
        task.add_done_callback(self._tasks.discard)

    @asynccontextmanager
    async def pin(self, name: bytes) -> AsyncIterator[Pinned]:
        if not (body := self._bodies.get(name)):
            raise MoveError("the pool has no such prefix")
        with closing(Pinned(self._engine, self._worker.ranks, body)) as source:
            await source.ready
            try:
                async with asyncio.timeout(MAX_PIN_S):
                    yield source
            except TimeoutError:
                raise MoveError(f"the prefix was not read in {MAX_PIN_S} s") from None

    async def _keep(self, job: Job, resident: Resident, source: Boundary, position: int) -> None:
        with closing(source):
            try:
                await source.ready
            except MoveError:
                job.tell(pb.EVENT_KIND_PASSED, position=position)
                return
            self._publish(source)
            job.tell(pb.EVENT_KIND_KEPT, position=position)
            if position - resident.origin >= WORTH_TOKENS and self._worker.store:
                if position + self._engine.layout.block_tokens >= job.start.tokens:
                    await asyncio.wait([job.task], timeout=HAND_OFF_S)
                await self._store(source, self._worker.store)

    def _publish(self, source: Boundary) -> None:
        body, rows = source.names, source.rows

        def forget() -> None:
            if self._bodies.get(body[-1]) is body:  # Or else a later copy has taken its place.
                del self._bodies[body[-1]]
                self._worker.catalog.update(body[-1], kept=False)

        self._bodies[body[-1]] = body
        self._worker.catalog.update(body[-1], kept=True)
        pool = self._engine.pool
        self._engine.submit(
            lambda: pool.keep_prefix(body, rows, lambda: self._loop.call_soon_threadsafe(forget))
        )

    async def _store(self, source: Boundary, address: str) -> None:
        writing = self._worker.peers.write(address, prefix_name(source.names[-1]), prefix=True)
        try:
            async with asyncio.timeout(MAX_PIN_S), writing as destination:
                await move(source, destination, self._worker.ranks)
        except (MoveError, TimeoutError) as error:
            if not isinstance(error, StoreFullError):
                logger.info("A prefix did not reach the store: %r", error)
