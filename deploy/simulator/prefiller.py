"""A prefill worker around the production policy. Mirrors `prefill.worker`."""

from collections.abc import Generator, Mapping
from contextlib import ExitStack, suppress

from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Signal, Steps
from deploy.simulator.job import Job
from deploy.simulator.pool import Resident
from deploy.simulator.store import Cache, Node, Store
from deploy.simulator.worker import Worker
from deploy.simulator.world import ViolationError, World
from kvtransfer.errors import MoveError
from kvtransfer.names import checkpoint_name, prefixes_in
from prefill.policy import PrefillPolicy, worth_fetching


class Prefiller(Worker):
    def __init__(
        self, world: World, name: str, node: Node, stores: Mapping[str, Store], peers: Mapping[str, Worker]
    ) -> None:
        scenario = world.scenario
        in_flight = scenario.steps_in_flight * scenario.batch_tokens
        scratch = scenario.layout.scratch_blocks(in_flight)
        super().__init__(world, name, "prefill", node, scratch)
        self._policy = PrefillPolicy(
            self.info.total_blocks - scratch, self.info.max_requests, self.footprint, self.info.batch_tokens
        )
        self._started: dict[str, Job] = {}
        self._stores, self._peers = stores, peers
        # The prefixes in its pool. They have what the windows of the tokens in flight leave.
        self.cache = Store(name, self.info.total_blocks - scratch, scenario.layout)

    def admit(self, job: Job) -> bool:
        self._policy.add(job.ticket, job.start.tokens, job.start.cached_tokens)
        return True

    def serve(self, job: Job) -> Steps:
        self._decide()
        yield job.turn
        yield from self._begin(job)
        job.origin = job.resident.settled
        if job.start.output:
            self.world.counts["recomputed tokens"] += job.start.tokens - job.origin
        else:
            self.world.counts["cached tokens"] += job.origin
        self._started[job.ticket] = job
        self.engine.run(job.resident)
        yield job.turn  # Until the decoder has read it.

    def release(self, job: Job) -> None:
        self._started.pop(job.ticket, None)
        self._policy.remove(job.ticket)
        self._decide()

    def keep(self, job: Job, position: int) -> None:
        if position <= job.resident.settled:
            job.tell(pb.EVENT_KIND_PASSED, position=position)
            self.announce()
        else:
            job.keep.add(position)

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
            for position in sorted(position for position in job.keep if position <= job.resident.settled):
                job.keep.remove(position)
                self._keep(job, position)
        self._decide()

    def load(self) -> pb.Load:
        return pb.Load(backlog_tokens=self._policy.backlog_tokens, long_tokens=self._policy.long_tokens)

    def on_shortage(self) -> None:
        if not self.engine.is_freeing:
            raise ViolationError(f"{self.name} started more prompts than its pool holds")

    def _begin(self, job: Job) -> Steps:
        world, start, resident, size = self.world, job.start, job.resident, self.footprint.block_tokens
        names = world.prompt_names(start.request)
        held = 0 if start.cold else next(prefixes_in(self.cache.prefixes, names), (0,))[0]
        job.keep.update(start.keep, [len(names) * size] * (len(names) > held))
        checkpoint = start.checkpoint or pb.Checkpoint()
        for address in checkpoint.stores if not 0 < checkpoint.position <= held * size else ():
            if (yield from self._load(resident, address, checkpoint_name(checkpoint.ticket))):
                world.counts["recoveries"] += 1
                return
        for prefix in worth_fetching(start.prefixes, held * size):
            job.keep.add(prefix.position)
            if (yield from self._load(resident, prefix.place, names[prefix.position // size - 1])):
                world.counts[f"prefixes from a {'store' if prefix.place in self._stores else 'peer'}"] += 1
                return
        if held and (yield from self._load(resident, self.name, names[held - 1])):
            world.counts["prefixes from its own pool"] += 1

    def _load(
        self, resident: Resident, place: str, name: str | bytes
    ) -> Generator[Signal | float, None, bool]:
        peer = self._peers.get(place)
        store = peer.cache if isinstance(peer, Prefiller) else self._stores[place]
        try:
            if peer and peer is not self and (peer.is_stopped or not peer.alive):
                raise MoveError("the other place does not answer")
            with ExitStack() as held:
                held.callback(store.release, snapshot := store.open(name))
                names, position = snapshot.cache
                if position >= resident.tokens:
                    raise MoveError("the snapshot is ahead of the client's tokens")
                if names != self.world.names(resident.request, position):
                    raise ViolationError(f"{resident.ticket} was given the cache of other tokens")
                yield from self.engine.until(lambda: self.pool.allocate(resident, position))
                if peer is not self:
                    yield self.world.scenario.costs.read_s(position)
                    self.may_fail()
                store.read(snapshot)
        except MoveError:
            self.engine.remove(resident)
            resident.settled = resident.scheduled = 0
            return False
        return True

    def _keep(self, job: Job, position: int) -> None:
        world = self.world
        cache = Cache(world.names(job.start.request, position), position)
        is_new = position - job.origin >= world.scenario.worth_tokens
        for store in [self.cache, self.node.store][: 1 + is_new] if position >= job.origin else ():
            with suppress(MoveError):
                store.keep_prefix(snapshot := store.write(cache, world.clock.now_s))
                store.release(snapshot)
        kept = cache.names[-1] in self.cache.prefixes
        job.tell(pb.EVENT_KIND_KEPT if kept else pb.EVENT_KIND_PASSED, position=position)

    def _decide(self) -> None:
        for ticket in self._policy.decide():
            self.jobs[ticket].turn.set()
        self.engine.chunk_tokens = self._policy.chunk_tokens
