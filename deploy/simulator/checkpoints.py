"""A decoder's checkpoints, in its node's store and then in another. Mirrors `decode.checkpoints`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Steps, Task
from deploy.simulator.job import Job
from deploy.simulator.store import Cache, Node, Store
from deploy.simulator.worker import Worker
from kvtransfer.errors import MoveError
from kvtransfer.names import checkpoint_name


class Checkpoints:
    def __init__(
        self, worker: Worker, node: Node, stores: Mapping[str, Store], copy: Callable[[int], Steps]
    ) -> None:
        """`copy` takes so many bytes from the pool to the node's store."""
        self._worker, self._world, self._node = worker, worker.world, node
        self._stores, self._copy = stores, copy
        self._taking: dict[Job, Task] = {}
        self._latest: dict[Job, pb.Checkpoint] = {}

    def take(self, job: Job, position: int) -> None:
        if self._world.scenario.store_rows and job not in self._taking:
            steps = self._take(job, position)
            self._taking[job] = Task(self._worker.process, steps, lambda: self._taking.pop(job))

    def release(self, job: Job) -> None:
        if task := self._taking.get(job):
            task.cancel()
        latest = self._latest.pop(job, job.start.checkpoint)
        if job.final:
            self._drop(latest)

    def _take(self, job: Job, position: int) -> Steps:
        store, name = self._node.store, checkpoint_name(job.ticket)
        try:
            yield from self._write(job, position, store, name)
            self._world.counts["checkpoints"] += 1
            self._announce(job, position, [store.address])
            if self._node.backup:
                yield from self._fetch(name, store, backup := self._node.backup.store)
                self._announce(job, position, [store.address, backup.address])
        except MoveError:
            self._world.counts["skipped checkpoints"] += 1

    def _write(self, job: Job, position: int, store: Store, name: str) -> Steps:
        resident, engine, clock = job.resident, self._worker.engine, self._world.clock
        yield from engine.until(lambda: resident in engine.running and resident.settled >= position)
        if resident.settled > position:
            raise MoveError("the stream had passed the boundary")
        departures, snapshot = resident.departures, store.write(Cache.of(self._world, resident), clock.now_s)
        try:
            yield from self._copy(snapshot.written_bytes)
            if resident.departures != departures:
                raise MoveError("the request has left its source")
            store.keep(name, snapshot, clock.now_s)
            store.keep_prefix(snapshot, name)
        finally:
            store.release(snapshot)

    def _fetch(self, name: str, store: Store, backup: Store) -> Steps:
        with ExitStack() as held:
            held.callback(store.release, original := store.open(name))
            held.callback(backup.release, copy := backup.write(original.cache, self._world.clock.now_s))
            yield self._world.scenario.costs.read_s(original.cache.position)
            store.read(original)
            backup.keep(name, copy, self._world.clock.now_s)

    def _announce(self, job: Job, position: int, stores: list[str]) -> None:
        last = self._latest.get(job, job.start.checkpoint)
        if last and last.ticket == job.ticket:
            stores = list(dict.fromkeys([*stores, *last.stores]))
        else:
            self._drop(last)
        latest = self._latest[job] = pb.Checkpoint(ticket=job.ticket, position=position, stores=stores)
        job.tell(pb.EVENT_KIND_CHECKPOINTED, checkpoint=latest)
        self._worker.announce()

    def _drop(self, checkpoint: pb.Checkpoint | None) -> None:
        if checkpoint and self._worker.alive:
            for address in checkpoint.stores:
                self._stores[address].drop(checkpoint_name(checkpoint.ticket))
