"""The prefill worker: computes a prompt, samples one token, and holds the snapshot for its decoder."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from baton.config import Config
from baton.startup import Rendezvous
from baton.v1 import worker_pb2 as pb
from engine.core import settled
from engine.destination import PoolDestination
from engine.job import Job
from engine.resident import Resident
from engine.source import PoolSource
from engine.worker import Worker
from kvtransfer.errors import DamagedError, MoveError
from kvtransfer.move import Source, move
from kvtransfer.names import checkpoint_name, prefix_name, prefix_named
from prefill.policy import PrefillPolicy, last_boundary, worth_fetching
from prefill.prefixes import Prefixes

logger = logging.getLogger(__name__)

# A place that takes longer than this over a snapshot is passed over.
FETCH_S, FETCH_TOKEN_S = 2, 10e-6


class PrefillWorker(Worker):
    def __init__(
        self, worker_id: str, config: Config, host: str, rendezvous: Rendezvous | None = None
    ) -> None:
        super().__init__(worker_id, "prefill", config, host, rendezvous)

    async def prepare(self) -> None:
        in_flight = self.engine.config.max_in_flight_tokens
        scratch = self.engine.layout.scratch_blocks(in_flight)
        self._policy = PrefillPolicy(
            self.info.total_blocks - scratch, self.info.max_requests, self.footprint, self.info.batch_tokens
        )
        self._chunk_tokens = 0
        self._configured_chunk_tokens = self.engine.config.scheduler_config.long_prefill_token_threshold
        self._residents: dict[str, Resident] = {}
        self._arrival = asyncio.Condition()
        self._prefixes = Prefixes(self)
        # For each job that has begun, the positions at which it keeps a prefix.
        self._keeping: dict[Job, set[int]] = {}

    def admit(self, job: Job) -> bool:
        self._policy.add(job.ticket, job.start.tokens, job.start.cached_tokens)
        return True

    async def serve(self, job: Job, resident: Resident) -> None:
        self._decide()
        await job.wait_for_turn()
        await self._begin(job, resident)
        async with self._arrival:
            self._residents[job.ticket] = resident
            self._arrival.notify_all()
        await job.wait_for_turn()  # Until the decoder has read it.

    def release(self, job: Job) -> None:
        self._residents.pop(job.ticket, None)
        self._keeping.pop(job, None)
        self.counters["cached_tokens"] += job.resident.origin if job.resident else 0
        self._policy.remove(job.ticket)
        self._decide()

    def keep(self, job: Job, position: int) -> None:
        if not self.engine.pool.is_caching or job.start.examined:
            super().keep(job, position)
        elif job not in self._keeping or not job.resident:
            job.start.keep.append(position)
        elif position not in self._keeping[job]:
            self._keeping[job].add(position)
            self._prefixes.keep(job, job.resident, position)

    def pin(self, snapshot: str, known_tokens: int) -> AbstractAsyncContextManager[Source]:
        name = prefix_named(snapshot)
        return self._prefixes.pin(name) if name else self._hand_off(snapshot, known_tokens)

    @asynccontextmanager
    async def _hand_off(self, ticket: str, known_tokens: int) -> AsyncIterator[PoolSource]:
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
            if position := settled(resident.request):
                self._policy.computed(ticket, position)
        self._decide()

    def load(self) -> pb.Load:
        return pb.Load(backlog_tokens=self._policy.backlog_tokens, long_tokens=self._policy.long_tokens)

    async def _begin(self, job: Job, resident: Resident) -> None:
        """From its checkpoint, or from the longest prefix that is worth having."""
        start, pool, size = job.start, self.engine.pool, self.footprint.block_tokens
        end = last_boundary(start.tokens, size)
        is_warm = (
            pool.is_caching
            and not start.cold
            and not resident.request.sampling_params.skip_reading_prefix_cache
        )
        names = resident.names(end) if is_warm else []
        held_tokens = self._prefixes.longest(names) * size
        self._keeping[job] = set()
        for position in [*start.keep, end] if end > held_tokens else start.keep:
            self.keep(job, position)
        checkpoint = start.checkpoint
        for store in checkpoint.stores if not 0 < checkpoint.position <= held_tokens else ():
            if await self._fetch(job, resident, store, checkpoint_name(checkpoint.ticket)):
                self.counters["recoveries"] += 1
                return
        for prefix in worth_fetching(start.prefixes if names else (), held_tokens):
            self.keep(job, prefix.position)  # The next prompt with this prefix will find it here.
            if await self._fetch(
                job, resident, prefix.place, prefix_name(names[prefix.position // size - 1])
            ):
                self.counters["fetched_prefixes"] += 1
                return
        await resident.replay_grammar()
        self.engine.submit(lambda: resident.run_from(pool.share_prefix(job.ticket, names), prefill_only=True))

    async def _fetch(self, job: Job, resident: Resident, place: str, snapshot: str) -> bool:
        try:
            async with (
                asyncio.timeout(FETCH_S + FETCH_TOKEN_S * job.start.tokens),
                self.peers.read(place, snapshot) as source,
            ):
                await move(source, PoolDestination(resident, self.counters, prefill_only=True), self.ranks)
        except (MoveError, TimeoutError) as error:
            logger.warning("No cache for %s from %s: %r", job.ticket, place, error)
            self.counters["damaged_moves"] += isinstance(error, DamagedError)
            resident.leave(for_good=False)
            return False
        return True

    def _decide(self) -> None:
        for ticket in self._policy.decide():
            self.jobs[ticket].turn.set()
        if (tokens := self._configured_chunk_tokens or self._policy.chunk_tokens) != self._chunk_tokens:
            self._chunk_tokens = tokens
            self.engine.submit(lambda: self.engine.limit_chunks(tokens))
