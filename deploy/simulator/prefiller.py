"""A prefill worker around the production policy. Mirrors `prefill.worker`."""

from collections.abc import Generator

from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Signal, Steps
from deploy.simulator.worker import Job, Worker
from deploy.simulator.world import ViolationError, World
from kvtransfer.errors import MoveError
from kvtransfer.layout import blocks_for
from prefill.policy import PrefillPolicy


class Prefiller(Worker):
    def __init__(self, world: World, name: str) -> None:
        scenario = world.scenario
        in_flight = scenario.steps_in_flight * scenario.batch_tokens
        scratch = sum(blocks_for(in_flight, group.block_tokens) for group in scenario.layout.windows)
        super().__init__(world, name, "prefill", scratch)
        self._policy = PrefillPolicy(
            self.info.total_blocks - scratch, self.info.max_requests, self.footprint, self.info.batch_tokens
        )
        self._started: dict[str, Job] = {}

    def admit(self, job: Job) -> bool:
        self._policy.add(job.ticket, job.start.tokens)
        return True

    def serve(self, job: Job) -> Steps:
        self._decide()
        yield job.turn
        self._started[job.ticket] = job
        self.engine.run(job.resident)
        yield job.turn  # Until the decoder has read it.

    def release(self, job: Job) -> None:
        self._started.pop(job.ticket, None)
        self._policy.remove(job.ticket)
        self._decide()

    def pin(self, ticket: str) -> Generator[Signal | float, None, Job]:
        """Waits until a prompt is computed. Its caller must `confirm` after reading."""
        yield from self.engine.until(lambda: ticket in self._started or not self.alive)
        if (job := self._started.get(ticket)) is None:
            raise MoveError("the other place is gone")
        yield from self.engine.until(lambda: job.resident.paused or job.resident.gone)
        self.confirm(job)
        return job

    def confirm(self, job: Job) -> None:
        if job.resident.gone:
            raise MoveError("the request has left its source")

    def die(self) -> None:
        super().die()
        self.engine.wake_waiters()

    def stepped(self, tickets: list[str]) -> None:
        for ticket, job in self._started.items():
            self._policy.computed(ticket, job.resident.settled)
        self._decide()

    def load(self) -> pb.Load:
        policy = self._policy
        return pb.Load(
            running=len(self.jobs), backlog_tokens=policy.backlog_tokens, long_tokens=policy.long_tokens
        )

    def on_shortage(self) -> None:
        if not self.engine.is_freeing:
            raise ViolationError(f"{self.name} started more prompts than its pool holds")

    def _decide(self) -> None:
        for ticket in self._policy.decide():
            self.jobs[ticket].turn.set()
        self.engine.chunk_tokens = self._policy.chunk_tokens
