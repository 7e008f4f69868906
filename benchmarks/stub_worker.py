"""A Baton worker that recites a script, so that a router can be timed or tested by itself."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import PrefillStats

from baton.config import Config
from baton.rpc import LoopThread, internal_server
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from engine import wire
from engine.session import RouterSession
from prefill.policy import last_boundary
from stub_model import MAX_TOKENS, Reciter

BLOCKS, BLOCK_TOKENS = 1 << 30, 256
BEAT_S = 0.5


class StubWorker(WorkerServiceServicer):
    """As a prefill worker, it claims to have found every whole block of a prompt in its cache."""

    def __init__(self, worker_id: str, config: Config, host: str) -> None:
        self._folder = config.model
        self._info = pb.WorkerInfo(
            id=worker_id,
            role=worker_id.partition("-")[0],
            pid=os.getpid(),
            total_blocks=BLOCKS,
            block_tokens=BLOCK_TOKENS,
            max_tokens=MAX_TOKENS,
            max_requests=1 << 16,
            batch_tokens=8192,
        )
        self.last_request: Any = None
        self._thread = LoopThread("worker")
        self.address = self._thread.run(self._start(host))

    def use_stores(self, local: str | None, backup: str | None) -> None:
        pass

    def drain(self, timeout_s: float) -> None:
        pass

    def stalled_s(self) -> float:
        return 0

    def close(self) -> None:
        self._thread.run(self._server.stop(None))

    async def Session(self, requests: AsyncIterator[pb.Commands], context: Any) -> None:
        session, reciter, news = RouterSession(0), Reciter(self._folder), asyncio.Event()
        loop = asyncio.get_running_loop()

        def load() -> pb.Load:
            return pb.Load(room_blocks=BLOCKS, beat=int(loop.time() / BEAT_S))

        async def keep_stepping() -> None:
            while True:
                news.clear()
                if (wait_s := reciter.wait_s()) == 0:
                    session.step(EngineCoreOutputs(outputs=reciter.step()))
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), BEAT_S if wait_s is None else min(wait_s, BEAT_S))
                session.load_changed()

        await context.write(pb.Report(info=self._info, load=load()))
        tasks = [asyncio.create_task(session.send(context.write, load)), asyncio.create_task(keep_stepping())]
        try:
            async for batch in requests:
                for command in batch.commands:
                    self._obey(command, session, reciter)
                news.set()
        finally:
            for task in tasks:
                task.cancel()

    def _obey(self, command: pb.Command, session: RouterSession, reciter: Reciter) -> None:
        ticket, start = command.ticket, command.start
        if not command.HasField("start"):
            return reciter.end(ticket)
        if start.adopt:
            return session.event(pb.Event(ticket=ticket, kind=pb.EVENT_KIND_REFUSED))
        session.event(pb.Event(ticket=ticket, kind=pb.EVENT_KIND_GRANTED))
        self.last_request, said = wire.decode_request(start.request), len(start.output_token_ids)
        limit = self.last_request.sampling_params.max_tokens
        if self._info.role == "decode":
            return reciter.begin(ticket, said + 1, limit)
        for position in {*start.keep, last_boundary(start.tokens, BLOCK_TOKENS)} - {0}:
            session.event(pb.Event(ticket=ticket, kind=pb.EVENT_KIND_KEPT, position=position))
        reciter.begin(ticket, said, limit)
        first = reciter.say(ticket)
        if not said:
            first.prefill_stats = PrefillStats(num_cached_tokens=start.tokens - start.tokens % BLOCK_TOKENS)
        session.step(EngineCoreOutputs(outputs=[first]))
        return reciter.end(ticket)

    async def _start(self, host: str) -> str:
        self._server, address = internal_server(host)
        add_WorkerServiceServicer_to_server(self, self._server)
        await self._server.start()
        return address
