"""The prefill worker: computes a prompt, samples one token, and holds the snapshot for its decoder."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from baton.config import Config
from baton.v1 import worker_pb2 as pb
from engine.core import settled
from engine.destination import PoolDestination
from engine.job import Job
from engine.resident import Resident
from engine.source import PoolSource
from engine.worker import Worker
from kvtransfer.errors import DamagedError, MoveError
from kvtransfer.layout import blocks_for
from kvtransfer.move import move
from kvtransfer.names import checkpoint_name
from prefill.policy import PrefillPolicy

logger = logging.getLogger(__name__)

# A store that takes longer than this over a checkpoint is passed over.
RECOVERY_S, RECOVERY_TOKEN_S = 2, 10e-6


class PrefillWorker(Worker):
    def __init__(self, worker_id: str, config: Config, host: str) -> None:
        super().__init__(worker_id, "prefill", config, host)

    async def prepare(self) -> None:
        in_flight = self.engine.config.max_in_flight_tokens
        scratch = sum(blocks_for(in_flight, group.block_tokens) for group in self.engine.layout.windows)
        self._policy = PrefillPolicy(
            self.info.total_blocks - scratch, self.info.max_requests, self.footprint, self.info.batch_tokens
        )
        self._chunk_tokens = 0
        self._configured_chunk_tokens = self.engine.config.scheduler_config.long_prefill_token_threshold
        self._residents: dict[str, Resident] = {}
        self._arrival = asyncio.Condition()

    def admit(self, job: Job) -> bool:
        self._policy.add(job.ticket, job.start.tokens, job.start.checkpoint.position)
        return True

    async def serve(self, job: Job, resident: Resident) -> None:
        self._decide()
        await job.wait_for_turn()
        if not await self._recover(job, resident):
            await resident.prefill()
        async with self._arrival:
            self._residents[job.ticket] = resident
            self._arrival.notify_all()
        await job.wait_for_turn()  # Until the decoder has read it.

    def release(self, job: Job) -> None:
        self._residents.pop(job.ticket, None)
        self._policy.remove(job.ticket)
        self._decide()

    @asynccontextmanager
    async def pin(self, ticket: str, known_tokens: int) -> AsyncIterator[PoolSource]:
        """The decoder calls early, so as to read the body while the rest is computed."""
        async with self._arrival:
            resident = await self._arrival.wait_for(lambda: self._residents.get(ticket))
        assert resident
        yield PoolSource(resident, self.ranks, known_tokens)
        # Only a whole read gets here. After any other, the router cancels the job.
        if job := self.jobs.get(ticket):
            job.turn.set()

    def stepped(self, token_counts: dict[str, int]) -> None:
        for ticket, resident in self._residents.items():
            self._policy.computed(ticket, settled(resident.request))
        self._decide()

    def load(self) -> pb.Load:
        return pb.Load(backlog_tokens=self._policy.backlog_tokens, long_tokens=self._policy.long_tokens)

    async def _recover(self, job: Job, resident: Resident) -> bool:
        """Start from the request's checkpoint, if a store still has a sound one."""
        checkpoint = job.start.checkpoint
        for store in checkpoint.stores:
            try:
                async with (
                    asyncio.timeout(RECOVERY_S + RECOVERY_TOKEN_S * job.start.tokens),
                    self.peers.read(store, checkpoint_name(checkpoint.ticket)) as source,
                ):
                    await move(
                        source, PoolDestination(resident, self.counters, prefill_only=True), self.ranks
                    )
            except (MoveError, TimeoutError) as error:
                logger.warning("No checkpoint of %s from %s: %r", job.ticket, store, error)
                self.counters["damaged_moves"] += isinstance(error, DamagedError)
                resident.leave(for_good=False)
            else:
                self.counters["recoveries"] += 1
                return True
        return False

    def _decide(self) -> None:
        for ticket in self._policy.decide():
            self.jobs[ticket].turn.set()
        if (tokens := self._configured_chunk_tokens or self._policy.chunk_tokens) != self._chunk_tokens:
            self._chunk_tokens = tokens
            self.engine.submit(lambda: self.engine.limit_chunks(tokens))
