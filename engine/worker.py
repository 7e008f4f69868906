"""What both roles share: an engine, its ranks, its routers, and one task for each request.

A request's task is its whole life here. Whatever ends it (its last token, a cancel, a lost router,
a failed move) unwinds the same `finally` blocks, so each block and seat is given back exactly once.
"""

import asyncio
import itertools
import logging
import os
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

import grpc

from baton import startup, tracing
from baton.config import Config, Role
from baton.rpc import LoopThread, internal_server
from baton.v1 import worker_pb2 as pb
from baton.v1.transfer_pb2 import Block, Part
from baton.v1.transfer_pb2_grpc import add_PlaceServiceServicer_to_server
from baton.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from engine import wire
from engine.arguments import fingerprint, worker_config
from engine.core import Engine, StepOutputs
from engine.group import Group
from engine.job import Job
from engine.resident import Resident
from engine.session import RouterSession
from engine.watchdog import Watchdog
from kvtransfer.catalog import Catalog
from kvtransfer.errors import DamagedError, MoveError
from kvtransfer.gauge import Gauge
from kvtransfer.move import Source
from kvtransfer.names import model_name
from kvtransfer.peers import Peers
from kvtransfer.place import PlaceService
from kvtransfer.ranks import Ranks, RemoteRank

logger = logging.getLogger(__name__)

# A hand-off passes between threads several times, and each pass can wait this long for the GIL.
SWITCH_INTERVAL_S = 0.0005
DRAIN_POLL_S = 0.01


class Worker(WorkerServiceServicer, ABC):
    def __init__(
        self, worker_id: str, role: Role, config: Config, host: str, rendezvous: startup.Rendezvous | None
    ) -> None:
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        os.environ["VLLM_COMPUTE_NANS_IN_LOGITS"] = "1"
        self.config = config
        # The addresses of its node's store and of one on another node.
        self.store: str | None = None
        self.backup_store: str | None = None
        self._draining = False
        self.jobs: dict[str, Job] = {}
        self.counters = Counter[str]()
        self.catalog = Catalog()
        self.tracer = tracing.make_tracer(config.tracing, role)
        self._group_blocks: list[int] = []
        self._sessions: dict[int, RouterSession] = {}
        self._session_indexes = itertools.count()
        self._thread = LoopThread("worker")
        size = config.pools[role].group_size
        group = self._group = Group(rendezvous, size, host) if rendezvous else None
        vllm_config = worker_config(config, role, **(group.arguments if group else {}))
        settings = fingerprint(config, vllm_config)  # Before loading the model rewrites some.
        self.engine = Engine(vllm_config, self._thread.loop, self._on_step, group)
        self.footprint = self.engine.footprint
        self._watchdog = Watchdog(self.engine, config.health.suspect_s)
        self.info = self._describe(worker_id, role, settings)
        self._model = model_name(self.info.fingerprint)
        self.address = self._thread.run(self._start(host))

    # For the supervisor. These block, and any thread may call them.

    def use_stores(self, local: str | None, backup: str | None) -> None:
        if local:
            with suppress(MoveError):  # Each move will try again.
                self._thread.run(self.peers.attach(local))
        self.store, self.backup_store = local, backup

    def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and wait for the routers to move or finish the others."""
        self._draining = True
        if self._group:
            self._group.drain()
        self._thread.loop.call_soon_threadsafe(self._announce_load)
        deadline = time.monotonic() + timeout_s
        while (
            self.jobs or any(s.has_news for s in list(self._sessions.values()))
        ) and time.monotonic() < deadline:
            time.sleep(DRAIN_POLL_S)

    def stalled_s(self) -> float:
        return self._watchdog.stalled_s

    def close(self) -> None:
        self._thread.run(self._server.stop(None))
        if self._group:  # Its engine steps for the others until the process ends.
            self._group.leave(self.config.router.drain_s + 1)
        else:
            self.engine.stop()

    # What a role supplies. All of it runs on the event loop.

    @abstractmethod
    async def prepare(self) -> None:
        """Called once, before the first router can connect."""

    @abstractmethod
    def admit(self, job: Job) -> bool: ...

    @abstractmethod
    async def serve(self, job: Job, resident: Resident) -> None:
        """Cancelled when the request finishes or its router lets go of it."""

    @abstractmethod
    def release(self, job: Job) -> None:
        """An admitted job has ended."""

    @abstractmethod
    def pin(self, snapshot: str, known_tokens: int) -> AbstractAsyncContextManager[Source]:
        """A snapshot, for a reader in another place."""

    @abstractmethod
    def stepped(self, token_counts: dict[str, int]) -> None:
        """The engine has moved on, and these unfinished jobs got new tokens."""

    @abstractmethod
    def load(self) -> pb.Load:
        """The role's own fields."""

    def abandon(self, job: Job) -> None:
        """Its router is gone."""
        job.task.cancel()

    def adopt(self, command: pb.Command, session: RouterSession) -> None:
        session.event(pb.Event(ticket=command.ticket, kind=pb.EVENT_KIND_REFUSED))

    def keep(self, job: Job, position: int) -> None:
        job.tell(pb.EVENT_KIND_PASSED, position=position)

    def retract(self, job: Job) -> None:
        pass

    # The rest.

    async def Session(  # type: ignore[override]
        self, requests: AsyncIterator[pb.Commands], context: grpc.aio.ServicerContext[pb.Commands, pb.Report]
    ) -> None:
        await context.write(pb.Report(info=self.info, load=self._report_load()))
        session = RouterSession(next(self._session_indexes))
        self._sessions[session.index] = session
        sender = asyncio.create_task(session.send(context.write, self._report_load))
        try:
            async for batch in requests:
                for command in batch.commands:
                    self._obey(command, session)
        finally:
            sender.cancel()
            session.closed = True
            del self._sessions[session.index]
            for job in self.jobs.values():
                if job.session is session:
                    self.abandon(job)

    def _obey(self, command: pb.Command, session: RouterSession) -> None:
        if command.keep:
            if job := self.jobs.get(command.ticket):
                self.keep(job, command.keep)
        elif command.retract:
            if job := self.jobs.get(command.ticket):
                self.retract(job)
        elif not command.HasField("start"):
            if (job := self.jobs.get(command.ticket)) and job.session in (session, None):
                job.final |= command.final
                job.task.cancel()
        elif command.start.adopt:
            self.adopt(command, session)
        elif command.ticket not in self.jobs:
            job = Job(command.ticket, command.start, session)
            if self._draining or not self.admit(job):
                job.tell(pb.EVENT_KIND_REFUSED)
                return
            job.tell(pb.EVENT_KIND_GRANTED)
            self.jobs[job.ticket] = job
            job.task = asyncio.create_task(self._run(job, session.index))
            job.task.add_done_callback(partial(self._ended, job))

    async def _run(self, job: Job, session_index: int) -> None:
        parent = tracing.context_of(job.start.traceparent)
        with tracing.span(self.tracer, self.info.role, parent, worker=self.info.id, ticket=job.ticket):
            resident = job.resident = await asyncio.to_thread(self._make_resident, job, session_index)
            try:
                await self.serve(job, resident)
            finally:
                resident.leave()

    def _make_resident(self, job: Job, session_index: int) -> Resident:
        request = wire.decode_request(job.start.request)
        request.request_id, request.client_index = job.ticket, session_index
        if job.start.output_token_ids or job.start.source:  # The first prefill has reported them.
            request.sampling_params.prompt_logprobs = None
            request.sampling_params.prompt_logprob_token_ids = None
        return Resident(self.engine, request, list(job.start.output_token_ids), self._model)

    def _ended(self, job: Job, task: asyncio.Task[None]) -> None:
        del self.jobs[job.ticket]
        self.release(job)
        if not task.cancelled() and (error := task.exception()):
            expected = isinstance(error, MoveError)
            logger.warning("Request %s failed: %r", job.ticket, error, exc_info=None if expected else error)
            self.counters["damaged_moves"] += isinstance(error, DamagedError)
            job.tell(pb.EVENT_KIND_FAILED, str(error))
            if not expected:
                self._watchdog.doubt()
        self._announce_load()

    def _on_step(self, outputs: StepOutputs) -> None:
        if any(output.num_nans_in_logits for step in outputs.values() for output in step.outputs):
            raise FloatingPointError("the logits hold NaN")
        token_counts = {}
        for index, step in outputs.items():
            if session := self._sessions.get(index):
                session.step(step)
            for output in step.outputs:
                if (job := self.jobs.get(output.request_id)) and output.finished:
                    job.final = job.session is not None
                    job.task.cancel()
                elif job:
                    token_counts[job.ticket], job.has_stepped = len(output.new_token_ids), True
                if job and len(output.new_token_ids) > 1:
                    self.counters["accepted_draft_tokens"] += len(output.new_token_ids) - 1
        self.stepped(token_counts)
        self._announce_load()

    def _beat(self) -> None:
        def count() -> None:
            self._group_blocks = self.engine.pool.used_by_group()

        if self.engine.pool.used_blocks or any(self._group_blocks):
            self.engine.submit(count)
        self._announce_load()

    def _announce_load(self) -> None:
        for session in self._sessions.values():
            session.load_changed()

    def _report_load(self) -> pb.Load:
        self.counters["computed_tokens"] = self.engine.connector.computed_tokens
        self.counters["recomputed_tokens"] = self.engine.connector.recomputed_tokens
        self.counters["draft_tokens"] = self.engine.connector.draft_tokens
        load = self.load()
        load.running, load.used_blocks = len(self.jobs), self.engine.pool.used_blocks
        load.stores.extend(filter(None, (self.store, self.backup_store)))
        load.group_blocks.extend(self._group_blocks or [0] * len(self.info.cache_groups))
        load.beat = self._watchdog.beats
        if self._watchdog.stalled_s:
            load.state = pb.WORKER_STATE_SUSPECT
        elif self._draining:
            load.state = pb.WORKER_STATE_DRAINING
        load.counters.update(self.counters)
        return load

    def _describe(self, worker_id: str, role: Role, settings: dict[str, str]) -> pb.WorkerInfo:
        engine, footprint = self.engine, self.footprint
        groups = engine.scheduler.kv_cache_config.kv_cache_groups
        dtypes = sorted({str(spec.dtype) for group in groups for spec in group.kv_cache_specs.values()})
        fitting_tokens = (engine.pool.total_blocks - footprint.window_blocks) * footprint.block_tokens
        return pb.WorkerInfo(
            id=worker_id,
            role=role,
            pid=os.getpid(),
            fingerprint={
                **settings,
                "the cache's dtype": str(dtypes),
                "the cache's layout": str(engine.layout),
            },
            total_blocks=engine.pool.total_blocks,
            block_tokens=footprint.block_tokens,
            window_blocks=footprint.window_blocks,
            max_tokens=min(engine.config.model_config.max_model_len, fitting_tokens),
            max_requests=engine.scheduler.max_num_active_reqs,
            batch_tokens=engine.scheduler.max_num_scheduled_tokens,
            cache_groups=engine.layout.names,
        )

    async def _warm_up(self) -> None:
        """A kernel that compiles under load freezes every stream."""
        startup.enter(startup.WARMING)
        await self._watchdog.probe(max(1, min(self.info.batch_tokens, self.info.max_tokens - 2)))
        await self.ranks.checksum(Part(blocks=[Block()]))

    async def _start(self, host: str) -> str:
        handles = self.engine.connector.ranks
        ranks = Ranks([RemoteRank(h.rank) if isinstance(h.rank, str) else h.rank for h in handles])
        self.ranks = Gauge(ranks, self.engine.layout, self.counters)
        self.peers = Peers(self.ranks, self.engine.layout.row_bytes)
        await self.prepare()
        if self._group:
            self._group.listen(self.engine.submit)
        await self._warm_up()
        self._watching = asyncio.create_task(self._watchdog.watch(lambda: bool(self.jobs), self._beat))
        self._server, address = internal_server(host)
        add_WorkerServiceServicer_to_server(self, self._server)
        add_PlaceServiceServicer_to_server(
            PlaceService(handles[0].region, self.pin, self.catalog), self._server
        )
        await self._server.start()
        return address
