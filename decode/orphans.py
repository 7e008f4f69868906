"""Streams whose router is gone. They decode on, until their client comes back through another."""

import asyncio

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

from baton.v1 import worker_pb2 as pb
from engine.job import Job
from engine.session import RouterSession

ORPHAN_S = 30


class Orphans:
    def __init__(self) -> None:
        self._timers: dict[Job, asyncio.TimerHandle] = {}
        self._adoptions: set[asyncio.Task[None]] = set()

    def keep(self, job: Job) -> None:
        job.session = None
        self._timers[job] = asyncio.get_running_loop().call_later(ORPHAN_S, job.task.cancel)

    def release(self, job: Job) -> None:
        if timer := self._timers.pop(job, None):
            timer.cancel()

    def adopt(self, ticket: str, job: Job | None, known: list[int], session: RouterSession) -> None:
        """`known` is the output that the client has."""

        async def adopt() -> None:
            granted = job is not None and await self._hand_over(job, known, session)
            kind = pb.EVENT_KIND_GRANTED if granted else pb.EVENT_KIND_REFUSED
            session.event(pb.Event(ticket=ticket, kind=kind))

        self._adoptions.add(task := asyncio.create_task(adopt()))
        task.add_done_callback(self._adoptions.discard)

    async def _hand_over(self, job: Job, known: list[int], session: RouterSession) -> bool:
        if (resident := job.resident) is None or not job.has_stepped:
            return False
        request, loop = resident.request, asyncio.get_running_loop()
        taken: asyncio.Future[bool] = loop.create_future()

        def redirect() -> None:
            """Between two steps: the output so far is the backlog, and the rest goes to the new router."""
            output = list(request.output_token_ids)
            backlog = output[len(known) :]
            lost = backlog and request.sampling_params.logprobs is not None  # They went to the old router.
            if output[: len(known)] != known or lost:
                loop.call_soon_threadsafe(taken.set_result, False)
            else:
                request.client_index = session.index
                loop.call_soon_threadsafe(switch, backlog)

        def switch(backlog: list[int]) -> None:
            """Not in the waiting task, which would wake only after the next step had been reported."""
            if job.task.done() or job.task.cancelling():
                taken.set_result(False)
                return
            job.tell(pb.EVENT_KIND_LEFT)
            self.release(job)
            job.session = session
            if session.closed:
                self.keep(job)
            elif backlog:
                session.step(EngineCoreOutputs(outputs=[EngineCoreOutput(job.ticket, backlog)]))
            taken.set_result(True)

        resident.engine.submit(redirect)
        return await taken
