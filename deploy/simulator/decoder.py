"""A decode worker around the production policy. Mirrors `decode.worker`."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing

from baton.v1 import worker_pb2 as pb
from decode.policy import DecodePolicy
from deploy.simulator.checkpoints import Checkpoints
from deploy.simulator.clock import Signal, Steps
from deploy.simulator.emigrant import Emigrant
from deploy.simulator.job import Job
from deploy.simulator.link import Link
from deploy.simulator.orphans import Orphans
from deploy.simulator.prefiller import Prefiller
from deploy.simulator.store import Cache, Node, Snapshot, Store
from deploy.simulator.worker import Worker
from deploy.simulator.world import ViolationError, World
from kvtransfer.errors import MoveError, StoreFullError


class Decoder(Worker):
    def __init__(
        self, world: World, name: str, node: Node, stores: Mapping[str, Store], sources: Mapping[str, Worker]
    ) -> None:
        super().__init__(world, name, "decode", node)
        self._sources, self._clock = sources, world.clock
        info, scenario = self.info, world.scenario
        self._policy = DecodePolicy(
            info.total_blocks,
            info.max_requests,
            self.footprint,
            scenario.max_stall_s,
            scenario.checkpoint_tokens,
        )
        self._checkpoints, self._orphans = Checkpoints(self, node, stores, self._copy), Orphans(self)
        self._copies_end_s = 0.0
        # For the checks: who is on the way out, since when each victim has stalled, and the last failed save.
        self._leaving: set[str] = set()
        self._stalls: dict[str, float] = {}
        self._failed_save_s = -math.inf

    def admit(self, job: Job) -> bool:
        if not self._policy.admit(
            job.ticket, job.start.tokens, job.start.max_tokens, bool(job.start.predecessor)
        ):
            return False
        residents = [job.resident, *(other.resident for other in self.jobs.values())]
        blocks = sum(r.blocks or self.pool.blocks_at(r.tokens, r.tokens) for r in residents if not r.gone)
        blocks -= self.pool.shared_blocks
        if blocks > self.info.total_blocks or len(residents) > self.info.max_requests:
            raise ViolationError(f"{self.name} is overbooked: {len(residents)} requests of {blocks} blocks")
        return True

    def serve(self, job: Job) -> Steps:
        resident = job.resident
        yield from self._immigrate(job) if job.start.predecessor else self._hand_off(job)
        while True:
            yield job.turn
            self.engine.pause(resident, job)
            store = self.node.store
            with ExitStack() as stored:
                try:
                    snapshot = yield from self._save(job, store, stored)
                except MoveError:
                    self._failed_save_s = self._clock.now_s
                    if self._policy.may_stay(job.ticket, self._clock.now_s):
                        self._leaving.discard(job.ticket)
                        self.engine.resume(resident, job)
                        continue
                    self._evict(job, "evictions")
                    return
                self._leaving.discard(job.ticket)
                self.engine.remove(resident)
                self.world.counts["retractions"] += 1
                self._policy.saved(job.ticket)
                self._decide()
                yield job.turn
                yield from self._allocate(job, resident.tokens - 1)
                yield from self._copy(snapshot.size_bytes)
                store.read(snapshot)
                self._commit(job)

    def release(self, job: Job) -> None:
        self._checkpoints.release(job)
        self._orphans.release(job)
        self._end_stall(job.ticket)
        self._leaving.discard(job.ticket)
        self._policy.remove(job.ticket)
        self._decide()

    def abandon(self, job: Job) -> None:
        if self.world.scenario.requests[job.start.request].resumable and job.has_stepped:
            self._orphans.keep(job)
        else:
            job.task.cancel()

    def adopt(self, link: Link, ticket: str, known: list[int]) -> None:
        self._orphans.adopt(link, ticket, known)

    def stepped(self, tickets: list[str]) -> None:
        for ticket in tickets:
            self._policy.advanced(ticket, 1)
            if ticket in self._stalls and ticket not in self._leaving:
                self._end_stall(ticket)
        self._decide()

    def load(self) -> pb.Load:
        return pb.Load(room_blocks=self._policy.room_blocks, retracted=self._policy.retracted)

    def on_shortage(self) -> None:
        self.world.counts["shortages"] += 1
        ending = any(job.task.cancelled for job in self.jobs.values())
        if not (self._leaving or ending or self.engine.is_freeing):
            raise ViolationError(f"{self.name} is short of blocks, and its policy is freeing none")

    def check_idle(self) -> None:
        super().check_idle()
        if self._policy.room_blocks != self.info.total_blocks:
            raise ViolationError(f"{self.name} is empty, but offers {self._policy.room_blocks} blocks")

    def _hand_off(self, job: Job) -> Steps:
        prefiller = self._sources[job.start.source]
        assert isinstance(prefiller, Prefiller)
        yield from self._allocate(job, job.start.tokens)
        source = yield from prefiller.pin(job.ticket)
        yield self.world.scenario.costs.read_s(job.start.tokens)
        self.may_fail()
        yield from prefiller.confirm(source)
        source.turn.set()
        job.resident.tokens, job.resident.last_token = source.resident.tokens, source.resident.last_token
        self._commit(job)

    def _immigrate(self, job: Job) -> Steps:
        resident, start, costs = job.resident, job.start, self.world.scenario.costs
        yield from self._allocate(job, start.tokens - 1, tail=False)
        yield from self._sources[start.source].until()
        with closing(Emigrant(self._sources[start.source], start.predecessor)) as source:
            yield from source.body()
            yield costs.read_s(start.tokens)
            yield from source.tail()
            tokens, last_token = source.resident.tokens, source.resident.last_token
            yield from self._take_blocks(lambda: self.pool.add_tail(resident, tokens - 1))
            yield costs.read_s(tokens - start.tokens)
            self.may_fail()
            yield from source.confirm()
        resident.tokens, resident.last_token = tokens, last_token
        self._commit(job)
        self.world.counts["migrations"] += 1
        self._policy.arrived(job.ticket, tokens)

    def _allocate(self, job: Job, position: int, tail: bool = True) -> Steps:
        yield from self._take_blocks(lambda: self.pool.allocate(job.resident, position, tail))
        self._policy.allocated(job.ticket, job.resident.rows)
        self._decide()

    def _take_blocks(self, take: Callable[[], bool]) -> Steps:
        def attempt() -> bool:
            if not (taken := take()):
                self.on_shortage()
            return taken

        yield from self.engine.until(attempt)

    def _commit(self, job: Job) -> None:
        self.pool.publish(job.resident)
        self.engine.run(job.resident)

    def _save(self, job: Job, store: Store, stored: ExitStack) -> Generator[Signal | float, None, Snapshot]:
        resident = job.resident
        if not self.world.scenario.store_rows:
            raise StoreFullError("there is no store")
        yield from self.engine.until(lambda: resident.settled == resident.scheduled)
        snapshot = store.write(Cache.of(self.world, resident))
        stored.callback(store.release, snapshot)
        yield from self._copy(snapshot.written_bytes)
        store.commit(snapshot)
        return snapshot

    def _copy(self, size_bytes: int) -> Steps:
        """Copies to and from the store share one link."""
        costs, now_s = self.world.scenario.costs, self._clock.now_s
        self._copies_end_s = max(self._copies_end_s, now_s) + size_bytes / costs.store_bytes_per_s
        yield self._copies_end_s - now_s + costs.move_s
        self.may_fail()

    def _evict(self, job: Job, count: str) -> None:
        self.world.counts[count] += 1
        job.tell(pb.EVENT_KIND_EVICTED)
        job.task.cancel()

    def _decide(self) -> None:
        decisions = self._policy.decide(self._clock.now_s)
        for ticket in decisions.retract:
            self._leaving.add(ticket)
            self._stalls[ticket] = self._clock.now_s
        for ticket in decisions.retract + decisions.restore:
            self.jobs[ticket].turn.set()
        for ticket, position in decisions.checkpoint:
            self._checkpoints.take(self.jobs[ticket], position)
        for ticket in decisions.revoke:
            self._evict(self.jobs[ticket], "revocations")

    def _end_stall(self, ticket: str) -> None:
        scenario = self.world.scenario
        if (since_s := self._stalls.pop(ticket, None)) is None or not scenario.check_stalls:
            return
        stall_s = self._clock.now_s - since_s
        excused_s = max(self._failed_save_s, self.world.stopped_until_s)
        if stall_s > scenario.max_stall_s and excused_s < since_s - scenario.max_stall_s:
            raise ViolationError(
                f"{ticket} stalled for {stall_s:.3f} s on {self.name}, with room in the store"
            )
