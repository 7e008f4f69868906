"""A prefill worker around the production policy. Mirrors `prefill.worker`."""

from collections.abc import Generator, Mapping

from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Signal, Steps
from deploy.simulator.job import Job
from deploy.simulator.pool import Resident
from deploy.simulator.store import Store
from deploy.simulator.worker import Worker
from deploy.simulator.world import ViolationError, World
from kvtransfer.errors import MoveError
from kvtransfer.layout import blocks_for
from kvtransfer.names import checkpoint_name
from prefill.policy import PrefillPolicy


class Prefiller(Worker):
    def __init__(self, world: World, name: str, stores: Mapping[str, Store]) -> None:
        scenario = world.scenario
        in_flight = scenario.steps_in_flight * scenario.batch_tokens
        scratch = sum(blocks_for(in_flight, group.block_tokens) for group in scenario.layout.windows)
        super().__init__(world, name, "prefill", scratch)
        self._policy = PrefillPolicy(
            self.info.total_blocks - scratch, self.info.max_requests, self.footprint, self.info.batch_tokens
        )
        self._started: dict[str, Job] = {}
        self._stores = stores

    def admit(self, job: Job) -> bool:
        checkpoint = job.start.checkpoint
        self._policy.add(job.ticket, job.start.tokens, checkpoint.position if checkpoint else 0)
        return True

    def serve(self, job: Job) -> Steps:
        self._decide()
        yield job.turn
        if job.start.checkpoint:
            yield from self._recover(job.resident, job.start.checkpoint)
        if job.start.output:
            self.world.counts["recomputed tokens"] += job.start.tokens - job.resident.settled
        self._started[job.ticket] = job
        self.engine.run(job.resident)
        yield job.turn  # Until the decoder has read it.

    def release(self, job: Job) -> None:
        self._started.pop(job.ticket, None)
        self._policy.remove(job.ticket)
        self._decide()

    def pin(self, ticket: str) -> Generator[Signal | float, None, Job]:
        """Waits until a prompt is computed. Its caller must `confirm` after reading."""
        yield from self.until(lambda: ticket in self._started)
        job = self._started[ticket]
        yield from self.until(lambda: job.resident.paused or job.resident.gone)
        yield from self.confirm(job)
        return job

    def confirm(self, job: Job) -> Steps:
        yield from self.until()
        if job.resident.gone:
            raise MoveError("the request has left its source")

    def stepped(self, tickets: list[str]) -> None:
        for ticket, job in self._started.items():
            self._policy.computed(ticket, job.resident.settled)
        self._decide()

    def load(self) -> pb.Load:
        return pb.Load(backlog_tokens=self._policy.backlog_tokens, long_tokens=self._policy.long_tokens)

    def on_shortage(self) -> None:
        if not self.engine.is_freeing:
            raise ViolationError(f"{self.name} started more prompts than its pool holds")

    def _recover(self, resident: Resident, checkpoint: pb.Checkpoint) -> Steps:
        for address in checkpoint.stores:
            try:
                yield from self._load(resident, self._stores[address], checkpoint_name(checkpoint.ticket))
            except MoveError:
                self.engine.remove(resident)
                resident.settled = resident.scheduled = 0
            else:
                self.world.counts["recoveries"] += 1
                return

    def _load(self, resident: Resident, store: Store, name: str) -> Steps:
        snapshot = store.open(name)
        request, _, position = snapshot.cache
        try:
            if request != resident.request:
                raise ViolationError(f"{resident.ticket} was given a checkpoint of request {request}")
            if position >= resident.tokens:
                raise MoveError("the snapshot is ahead of the client's tokens")
            yield from self.engine.until(lambda: self.pool.allocate(resident, position))
            yield self.world.scenario.costs.read_s(position)
            self.may_fail()
            store.read(snapshot)
        finally:
            store.release(snapshot)

    def _decide(self) -> None:
        for ticket in self._policy.decide():
            self.jobs[ticket].turn.set()
        self.engine.chunk_tokens = self._policy.chunk_tokens
