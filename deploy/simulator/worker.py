"""What both roles share. Mirrors `engine.worker`: one task for each request, and one way for it to end."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from baton.config import Role
from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Process, Steps, Task
from deploy.simulator.engine import Engine
from deploy.simulator.job import Job
from deploy.simulator.link import Command, Link, Output, Start
from deploy.simulator.pool import BlockPool, Resident
from deploy.simulator.store import Node
from deploy.simulator.world import ViolationError, World
from kvtransfer.errors import MoveError

# As in `engine.watchdog` and `engine.worker`, which import vLLM.
BEAT_S = 0.5
DRAIN_POLL_S = 0.01


class Worker(ABC):
    def __init__(self, world: World, name: str, role: Role, node: Node, scratch_blocks: int = 0) -> None:
        scenario = world.scenario
        size = getattr(scenario, role)
        self.world, self.name, self.role, self.alive = world, name, role, True
        self.node = node
        self.jobs: dict[str, Job] = {}
        self.links: list[Link] = []
        self.on_death: Callable[[], None] = lambda: None
        # The job that killed it.
        self.poison: Job | None = None
        self.is_draining = False
        self._beats, self._stalled_s = 0, 0.0
        self.process = Process(world.clock)
        self.footprint = footprint = scenario.layout.footprint(scenario.steps_in_flight)
        self.pool = BlockPool(name, size.blocks, scenario.layout, world.clock)
        cost = getattr(scenario.costs, role)
        self.engine = Engine(
            world, name, self.process, self.pool, cost, role == "prefill", self._on_step, self.on_shortage
        )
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

    # What a role supplies.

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
    def load(self) -> pb.Load:
        """The role's own fields."""

    @abstractmethod
    def on_shortage(self) -> None:
        """A request could not have the blocks that it needs."""

    def abandon(self, job: Job) -> None:
        job.task.cancel()

    def adopt(self, link: Link, ticket: str, known: list[int]) -> None:
        raise ViolationError(f"{self.name} was asked for {ticket}, but keeps no orphans")

    def keep(self, job: Job, position: int) -> None:
        raise ViolationError(f"{self.name} was asked to keep a prefix")

    # What befalls it.

    @property
    def is_stopped(self) -> bool:
        return self.engine.is_hung or self.process.is_frozen

    def beat(self) -> None:
        if self.process.is_frozen:
            return
        is_stalled = self.engine.is_hung and (self.jobs or self._stalled_s)
        self._beats, self._stalled_s = self._beats + 1, self._stalled_s + BEAT_S if is_stalled else 0
        self.announce()

    def go_on(self, stopped_s: float) -> None:
        """Until its next beat, a worker that was frozen takes its own engine for stalled."""
        if self.process.is_frozen:
            self._stalled_s += stopped_s
        self.process.thaw()
        self.engine.go_on()

    def drain(self) -> None:
        self.is_draining = True
        self.process.after(self.world.scenario.router.drain_s, self.die)
        self._leave_if_drained()
        self.announce()

    def die(self) -> None:
        if not self.alive:
            return
        self.alive = False
        for link in self.links:
            link.close()
        for job in self.jobs.values():
            job.task.cancel()
        self.process.after(0, self.engine.go_on)  # Its tasks unwind, so that its blocks can be counted.
        self.process.thaw()
        self.on_death()

    # For routers and readers.

    def receive(self, link: Link, command: Command | None) -> None:
        self.process.call(self._obey, link, command)

    def until(self, condition: Callable[[], bool] = lambda: True) -> Steps:
        """For a reader in another process."""
        yield from self.engine.until(lambda: not self.alive or condition())
        if not self.alive:
            raise MoveError("the other place is gone")

    def report_load(self) -> pb.Load:
        load = self.load()
        load.stores.extend(node.store.address for node in (self.node, self.node.backup) if node)
        load.running, load.beat = len(self.jobs), self._beats
        if self._stalled_s > self.world.scenario.health.suspect_s:
            load.state = pb.WORKER_STATE_SUSPECT
        elif self.is_draining:
            load.state = pb.WORKER_STATE_DRAINING
        return load

    def announce(self) -> None:
        load = self.report_load()
        for link in self.links:
            link.flush(load)

    def may_fail(self) -> None:
        """After a copy."""
        if self.world.happens(self.world.scenario.faults.failed_moves, "failed moves"):
            raise MoveError("an injected fault")

    def check_idle(self) -> None:
        if self.jobs or self.pool.free_blocks != self.pool.total_blocks:
            held = self.pool.total_blocks - self.pool.free_blocks
            raise ViolationError(f"{self.name} still holds {held} blocks, for {list(self.jobs)}")

    def _obey(self, link: Link, command: Command | None) -> None:
        if not self.alive:
            return
        if command is None:
            self.links.remove(link)
            for job in [job for job in self.jobs.values() if job.link is link]:
                self.abandon(job)
            return
        ticket, start, final, keep = command
        if keep:
            if known := self.jobs.get(ticket):
                self.keep(known, keep)
        elif start is None:
            if (known := self.jobs.get(ticket)) and known.link in (link, None):
                known.final |= final
                known.task.cancel()
        elif start.adopt:
            self.adopt(link, ticket, start.output)
        elif ticket not in self.jobs:
            self._start(Job(ticket, start, link, self._make_resident(ticket, start)))

    def _start(self, job: Job) -> None:
        if not self.is_draining and self.admit(job):
            job.tell(pb.EVENT_KIND_GRANTED)
            self.jobs[job.ticket] = job
            job.task = Task(self.process, self._run(job), partial(self._ended, job))
        else:
            self.world.counts["refused grants"] += 1
            job.tell(pb.EVENT_KIND_REFUSED)
        self.announce()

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
            job.tell(pb.EVENT_KIND_FAILED)
        self.announce()
        self._leave_if_drained()

    def _leave_if_drained(self) -> None:
        if self.is_draining and not self.jobs:
            self.process.after(DRAIN_POLL_S, self.die)

    def _on_step(self, sampled: list[Resident]) -> None:
        tickets, requests = [], self.world.scenario.requests
        for resident in sampled:
            job, finished = self.jobs[resident.ticket], resident.tokens == resident.end_tokens
            if requests[resident.request].poison:
                self._taste(job)
            if job.link:
                job.link.report.outputs.append(Output(job.ticket, resident.last_token, finished))
            if finished:
                job.final = job.link is not None
                job.task.cancel()
            else:
                job.has_stepped = True
                tickets.append(job.ticket)
        self.stepped(tickets)
        self.announce()

    def _taste(self, job: Job) -> None:
        request = self.world.scenario.requests[job.start.request]
        poison, output_tokens = request.poison, job.resident.tokens - request.prompt_tokens
        if self.alive and poison and self.role in poison.roles and output_tokens > poison.after_tokens:
            self.world.counts["poisoned workers"] += 1
            self.poison = job
            self.die()
