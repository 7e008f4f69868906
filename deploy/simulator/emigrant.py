"""A running stream as the source of a move to another decoder. Mirrors `decode.migration`."""

from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Steps
from deploy.simulator.worker import Worker
from kvtransfer.errors import MoveError

MAX_PAUSE_S = 2


class Emigrant:
    """Its reader waits for `body`, `tail` and `confirm`, and calls `close` whatever happens."""

    def __init__(self, source: Worker, ticket: str) -> None:
        if not (job := source.jobs.get(ticket)):
            raise MoveError("the stream is not here")
        self._source, self._engine, self._job, self.resident = source, source.engine, job, job.resident
        self._departures = 0
        self._is_over = False

    def body(self) -> Steps:
        """A retracted stream must come back first."""
        yield from self._source.until(lambda: self.resident in self._engine.running or self._has_ended)
        self._departures = self.resident.departures
        self._check()

    def tail(self) -> Steps:
        resident = self.resident
        yield from self.confirm(whole=False)
        self._engine.pause(resident, self)
        self._source.process.after(MAX_PAUSE_S, self._give_up)
        yield from self._source.until(lambda: resident.settled == resident.scheduled or self._is_over)
        self._check()

    def confirm(self, whole: bool = True) -> Steps:
        yield from self._source.until()
        self._check()
        if whole:
            self._is_over = True
            self._job.tell(pb.EVENT_KIND_LEFT)
            self._job.task.cancel()
            self._source.announce()

    def close(self) -> None:
        self._source.process.after(0, self._give_up)

    @property
    def _has_ended(self) -> bool:
        return self._job.task.cancelled or self._source.jobs.get(self._job.ticket) is not self._job

    def _check(self) -> None:
        if self._is_over or self._has_ended or self.resident.departures != self._departures:
            raise MoveError("the request has left its source, or has paused too long")

    def _give_up(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._engine.resume(self.resident, self)
