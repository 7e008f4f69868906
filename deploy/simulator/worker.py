"""What both roles share. Mirrors `engine.worker`: one task for each request, and one way for it to end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial

from baton.config import Role
from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Signal, Steps, Task
from deploy.simulator.engine import Engine
from deploy.simulator.link import Link, Output, Start
from deploy.simulator.pool import BlockPool, Resident
from deploy.simulator.world import ViolationError, World
from kvtransfer.errors import MoveError


@dataclass(eq=False)
class Job:
    ticket: str
    start: Start
    link: Link
    resident: Resident
    task: Task = field(init=False)
    turn: Signal = field(default_factory=Signal)
    failed: bool = False


class Worker(ABC):
    def __init__(self, world: World, name: str, role: Role, scratch_blocks: int = 0) -> None:
        scenario = world.scenario
        size = getattr(scenario, role)
        self.world, self.name, self.alive = world, name, True
        self.jobs: dict[str, Job] = {}
        self.links: list[Link] = []
        self.footprint = footprint = scenario.layout.footprint(scenario.steps_in_flight)
        self.pool = BlockPool(name, size.blocks, scenario.layout, world.clock)
        cost = getattr(scenario.costs, role)
        self.engine = Engine(world, self.pool, cost, role == "prefill", self._on_step, self.on_shortage)
        self.info = pb.WorkerInfo(
            id=name,
            role=role,
            total_blocks=size.blocks,
            block_tokens=footprint.block_tokens,
            window_blocks=footprint.window_blocks,
            max_tokens=max(0, size.blocks - scratch_blocks - footprint.window_blocks)
            * footprint.block_tokens,
            max_requests=size.max_requests,
            batch_tokens=scenario.batch_tokens,
        )

    @abstractmethod
    def admit(self, job: Job) -> bool: ...

    @abstractmethod
    def serve(self, job: Job) -> Steps: ...

    @abstractmethod
    def release(self, job: Job) -> None: ...

    @abstractmethod
    def stepped(self, tickets: list[str]) -> None:
        """These unfinished jobs have one more token."""

    @abstractmethod
    def load(self) -> pb.Load: ...

    @abstractmethod
    def on_shortage(self) -> None:
        """A request could not have the blocks that it needs."""

    def obey(self, link: Link, ticket: str, start: Start | None) -> None:
        if start is None:
            if job := self.jobs.get(ticket):
                job.task.cancel()
        elif self.alive and ticket not in self.jobs:
            job = Job(ticket, start, link, self._make_resident(ticket, start))
            if self.admit(job):
                link.event(ticket, pb.EVENT_KIND_GRANTED)
                self.jobs[ticket] = job
                job.task = Task(self.world.clock, self._run(job), partial(self._ended, job))
            else:
                self.world.counts["refused grants"] += 1
                link.event(ticket, pb.EVENT_KIND_REFUSED)
            self.announce()

    def die(self) -> None:
        self.alive = False
        for link in self.links:
            link.close()
        for job in self.jobs.values():
            job.task.cancel()

    def announce(self) -> None:
        load = self.load()
        for link in self.links:
            link.flush(load)

    def check_idle(self) -> None:
        if self.jobs or self.pool.free_blocks != self.pool.total_blocks:
            held = self.pool.total_blocks - self.pool.free_blocks
            raise ViolationError(f"{self.name} still holds {held} blocks, for {list(self.jobs)}")

    def _make_resident(self, ticket: str, start: Start) -> Resident:
        request = self.world.scenario.requests[start.request]
        return Resident(
            ticket,
            start.request,
            tokens=request.prompt_tokens + len(start.output),
            last_token=start.output[-1] if start.output else 0,
            end_tokens=min(request.prompt_tokens + request.output_tokens, start.max_tokens),
            common_blocks=min(request.shared_tokens, request.prompt_tokens) // self.footprint.block_tokens,
        )

    def _run(self, job: Job) -> Steps:
        try:
            yield from self.serve(job)
        except MoveError:
            job.failed = True

    def _ended(self, job: Job) -> None:
        self.engine.remove(job.resident)
        del self.jobs[job.ticket]
        self.release(job)
        if job.failed:
            job.link.event(job.ticket, pb.EVENT_KIND_FAILED)
        self.announce()

    def _on_step(self, sampled: list[Resident]) -> None:
        tickets = []
        for resident in sampled:
            job, finished = self.jobs[resident.ticket], resident.tokens == resident.end_tokens
            job.link.report.outputs.append(Output(job.ticket, resident.last_token, finished))
            if finished:
                job.task.cancel()
            else:
                tickets.append(job.ticket)
        self.stepped(tickets)
        self.announce()
