"""Streams whose router is gone, until another adopts them. Mirrors `decode.orphans`."""

from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Steps, Task
from deploy.simulator.job import Job
from deploy.simulator.link import Link, Output
from deploy.simulator.worker import Worker
from deploy.simulator.world import continuation


class Orphans:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._world = worker, worker.world
        self._timers: dict[Job, object] = {}

    def keep(self, job: Job) -> None:
        job.link, self._timers[job] = None, object()
        self._worker.process.after(self._world.scenario.orphan_s, self._expire, job, self._timers[job])

    def release(self, job: Job) -> None:
        self._timers.pop(job, None)

    def adopt(self, link: Link, ticket: str, known: list[int]) -> None:
        Task(self._worker.process, self._adopt(link, ticket, self._worker.jobs.get(ticket), known))

    def _adopt(self, link: Link, ticket: str, job: Job | None, known: list[int]) -> Steps:
        granted = False
        if job and job.has_stepped:
            yield from self._worker.engine.until(lambda: True)
            granted = self._hand_over(job, known, link)
            self._worker.announce()  # The answer can leave in a later report than the backlog.
        self._world.counts["adoptions" if granted else "refused adoptions"] += 1
        link.event(pb.Event(ticket=ticket, kind=pb.EVENT_KIND_GRANTED if granted else pb.EVENT_KIND_REFUSED))
        self._worker.announce()

    def _hand_over(self, job: Job, known: list[int], link: Link) -> bool:
        worker, resident = self._worker, job.resident
        position = self._world.scenario.requests[resident.request].prompt_tokens + len(known)
        if position > resident.tokens or job.task.cancelled or worker.jobs.get(job.ticket) is not job:
            return False
        job.tell(pb.EVENT_KIND_LEFT)
        self.release(job)
        job.link = link
        if link not in worker.links:
            self.keep(job)
        backlog = continuation(resident.request, position, known[-1], resident.tokens - position)
        link.report.outputs += [Output(job.ticket, token, False) for token in backlog]
        return True

    def _expire(self, job: Job, timer: object) -> None:
        if self._timers.get(job) is timer:
            self._world.counts["expired orphans"] += 1
            job.task.cancel()
