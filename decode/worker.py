"""The decode worker: reads a snapshot, continues it, and takes turns in the store when the pool is full."""

import time
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from baton.config import Config
from baton.v1 import worker_pb2 as pb
from decode.policy import DecodePolicy
from engine.destination import PoolDestination
from engine.resident import Resident
from engine.source import PoolSource
from engine.worker import Job, Worker
from kvtransfer.errors import MoveError, StoreFullError
from kvtransfer.move import Source, move
from kvtransfer.peers import Peers


class DecodeWorker(Worker):
    def __init__(self, worker_id: str, config: Config, host: str, store_address: str | None) -> None:
        self._store = store_address
        super().__init__(worker_id, "decode", config, host)

    async def prepare(self) -> None:
        info = self.info
        self._policy = DecodePolicy(
            info.total_blocks, info.max_requests, self.footprint, self.config.decode.max_stall_s
        )
        # Body blocks are shared by Baton's names. vLLM's would cost a hash for every four tokens.
        self.engine.core.request_block_hasher = None
        self._peers = Peers(self.ranks, self.engine.layout.row_bytes)
        if self._store:
            await self._peers.attach(self._store)

    def admit(self, job: Job) -> bool:
        return self._policy.admit(job.ticket, job.start.tokens, job.start.max_tokens)

    async def serve(self, job: Job, resident: Resident) -> None:
        await self._load(job, resident, job.start.source, job.start.tokens)
        while True:
            await job.wait_for_turn()
            resident.pause()
            async with AsyncExitStack() as stored:
                try:
                    store = await self._save(job, resident, stored)
                except MoveError as error:
                    if self._policy.may_stay(job.ticket, time.monotonic()):
                        resident.resume()
                        continue
                    self._evict(job, str(error))
                    return
                resident.leave(cache_body=True)
                self.counters["retractions"] += 1
                self._policy.saved(job.ticket)
                self._decide()
                await job.wait_for_turn()
                await self._load(job, resident, store, resident.request.num_tokens - 1)

    def release(self, job: Job) -> None:
        self._policy.remove(job.ticket)
        self._decide()

    def pin(self, ticket: str) -> AbstractAsyncContextManager[Source]:
        raise MoveError("a decoder's snapshots leave only for its store")

    def stepped(self, token_counts: dict[str, int]) -> None:
        for ticket, count in token_counts.items():
            self._policy.advanced(ticket, count)
        self._decide()

    def load(self) -> pb.Load:
        return pb.Load(room_blocks=self._policy.room_blocks)

    async def _load(self, job: Job, resident: Resident, address: str, position: int) -> None:
        destination = PoolDestination(resident, position, self.counters)
        self._policy.allocated(job.ticket, await destination.allocate())
        self._decide()
        async with self._peers.read(address, job.ticket) as source:
            await move(source, destination, self.ranks)

    async def _save(self, job: Job, resident: Resident, stored: AsyncExitStack) -> str:
        """Move a pausing request to the store, which keeps it until `stored` closes."""
        if not self._store:
            raise StoreFullError("there is no store")
        destination = await stored.enter_async_context(self._peers.write(self._store, job.ticket))
        await move(PoolSource(resident, self.ranks), destination, self.ranks)
        return self._store

    def _decide(self) -> None:
        decisions = self._policy.decide(time.monotonic())
        for ticket in decisions.retract + decisions.restore:
            self.jobs[ticket].turn.set()
        for ticket in decisions.revoke:
            self._evict(self.jobs[ticket], "a retracted stream needs the room")

    def _evict(self, job: Job, reason: str) -> None:
        self.counters["evictions"] += 1
        job.session.event(job.ticket, pb.EVENT_KIND_EVICTED, reason)
        job.task.cancel()
