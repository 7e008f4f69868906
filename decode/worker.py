"""The decode worker: reads a snapshot, continues it, and takes turns in the store when the pool is full."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from baton import tracing
from baton.config import Config
from baton.startup import Rendezvous
from baton.v1 import worker_pb2 as pb
from decode.arrivals import Arrivals
from decode.checkpoints import Checkpoints
from decode.migration import emigrate
from decode.orphans import Orphans
from decode.policy import DecodePolicy
from engine.destination import PoolDestination
from engine.job import Job
from engine.resident import Resident
from engine.session import RouterSession
from engine.source import PoolSource
from engine.worker import Worker
from kvtransfer import network
from kvtransfer.errors import MoveError, StoreFullError
from kvtransfer.gauge import Gauge
from kvtransfer.move import Source, move
from kvtransfer.rank import Rank


class DecodeWorker(Worker):
    def __init__(
        self, worker_id: str, config: Config, host: str, rendezvous: Rendezvous | None = None
    ) -> None:
        super().__init__(worker_id, "decode", config, host, rendezvous)

    async def prepare(self) -> None:
        info, config = self.info, self.config.decode
        self._policy = DecodePolicy(
            info.total_blocks,
            info.max_requests,
            self.footprint,
            config.max_stall_s,
            config.checkpoint_tokens,
            1 + config.draft_tokens,
        )
        self._checkpoints, self._orphans, self._arrivals = Checkpoints(self), Orphans(), Arrivals()

    def admit(self, job: Job) -> bool:
        start = job.start
        return self._policy.admit(job.ticket, start.tokens, start.max_tokens, bool(start.predecessor))

    async def serve(self, job: Job, resident: Resident) -> None:
        start = job.start
        if start.predecessor:
            await self._load(job, resident, start.source, start.tokens - 1, start.predecessor)
            self.counters["migrations"] += 1
            self._policy.arrived(job.ticket, resident.request.num_tokens)
        else:
            await self._load(job, resident, start.source, start.tokens)
        while True:
            await job.wait_for_turn()
            resident.pause(job)
            async with AsyncExitStack() as stored:
                try:
                    store = await self._save(job, resident, stored)
                except MoveError as error:
                    if self._policy.may_stay(job.ticket, time.monotonic()):
                        resident.resume(job)
                        continue
                    self._evict(job, str(error))
                    return
                resident.leave(for_good=False)
                self.counters["retractions"] += 1
                self._policy.saved(job.ticket)
                self._decide()
                await job.wait_for_turn()
                await self._load(job, resident, store, resident.request.num_tokens - 1)

    def release(self, job: Job) -> None:
        self._checkpoints.release(job)
        self._orphans.release(job)
        self._policy.remove(job.ticket)
        self._decide()

    def retract(self, job: Job) -> None:
        if self._policy.retract(job.ticket, time.monotonic()):
            job.turn.set()

    def abandon(self, job: Job) -> None:
        if job.start.resumable and job.has_stepped:
            self._orphans.keep(job)
        else:
            job.task.cancel()

    def adopt(self, command: pb.Command, session: RouterSession) -> None:
        known = list(command.start.output_token_ids)
        self._orphans.adopt(command.ticket, self.jobs.get(command.ticket), known, session)

    @asynccontextmanager
    async def pin(self, snapshot: str, known_tokens: int) -> AsyncIterator[Source]:
        if not (job := self.jobs.get(snapshot)) or not job.resident:
            raise MoveError("the stream is not here")
        async with emigrate(job.resident, self.ranks, known_tokens) as source:
            yield source
        job.tell(pb.EVENT_KIND_LEFT)
        job.task.cancel()

    def stepped(self, token_counts: dict[str, int]) -> None:
        for ticket, count in token_counts.items():
            self._policy.advanced(ticket, count)
        self._decide()

    def load(self) -> pb.Load:
        self.counters["dropped_blocks"] = self.engine.pool.dropped_blocks
        return pb.Load(room_blocks=self._policy.room_blocks, retracted=self._policy.retracted)

    async def _load(
        self, job: Job, resident: Resident, address: str, position: int, predecessor: str = ""
    ) -> None:
        """A predecessor is still decoding, so `position` is only how far it had come."""
        destination = PoolDestination(resident, self.counters)
        # A restore wants its own bytes, and has no time to wait.
        names = resident.names(position) if self.engine.pool.is_caching and not job.has_stepped else []
        async with self._arrivals.expect(names) as destination.on_body:
            self._policy.allocated(job.ticket, await destination.allocate(position, tail=not predecessor))
            self._decide()
            snapshot, known_tokens = predecessor or job.ticket, resident.request.num_tokens
            kind = "restore" if job.has_stepped else "migration" if predecessor else "hand-off"
            with tracing.span(self.tracer, kind), self._measured(job) as ranks:
                async with self.peers.read(address, snapshot, known_tokens) as source:
                    await move(source, destination, ranks)

    @contextmanager
    def _measured(self, job: Job) -> Iterator[Rank]:
        """The ranks for a load, of which the doctor hears."""
        if not job.start.examined:
            yield self.ranks
            return
        totals, before = Counter[str](), network.received()
        yield Gauge(self.ranks, self.engine.layout, totals)
        size, seconds = totals["copied_bytes/in"], totals["copy_microseconds/in"] / 1e6
        transport = network.transport(network.received() - before, size)
        job.tell(pb.EVENT_KIND_LOADED, transfer=pb.Transfer(bytes=size, seconds=seconds, transport=transport))

    async def _save(self, job: Job, resident: Resident, stored: AsyncExitStack) -> str:
        """Move a pausing request to the store, which keeps it until `stored` closes."""
        if not (store := self.store):
            raise StoreFullError("there is no store")
        destination = await stored.enter_async_context(self.peers.write(store, job.ticket))
        with tracing.span(self.tracer, "retraction"):
            await move(PoolSource(resident, self.ranks), destination, self.ranks)
        return store

    def _decide(self) -> None:
        decisions = self._policy.decide(time.monotonic())
        for ticket in decisions.retract + decisions.restore:
            self.jobs[ticket].turn.set()
        for ticket, position in decisions.checkpoint:
            self._checkpoints.take(self.jobs[ticket], position)
        for ticket in decisions.revoke:
            self._evict(self.jobs[ticket], "a retracted stream needs the room")

    def _evict(self, job: Job, reason: str) -> None:
        self.counters["evictions"] += 1
        job.tell(pb.EVENT_KIND_EVICTED, reason)
        job.task.cancel()
