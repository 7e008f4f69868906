"""A request that the doctor places by hand, over connections of its own."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from baton.rpc import internal_channel
from baton.v1 import worker_pb2 as pb
from baton.v1.transfer_pb2 import ReadRequest, WatchRequest
from baton.v1.transfer_pb2_grpc import PlaceServiceStub
from engine import wire
from engine.outputs import Output, split_step
from kvtransfer.remote import RemoteSource
from kvtransfer.status import raise_from_status
from router.link import Link

_ENDS = {
    pb.EVENT_KIND_REFUSED: "has no room",
    pb.EVENT_KIND_EVICTED: "evicted it",
    pb.EVENT_KIND_FAILED: "failed",
}


class SpecimenError(Exception):
    pass


class Specimen:
    def __init__(self, prompt: Sequence[int], max_tokens: int, logprobs: int) -> None:
        self.prompt, self._max_tokens = prompt, max_tokens
        self.output: list[int] = []
        # For each token of the output, those of the likeliest tokens.
        self.logprobs: list[dict[int, float]] = []
        self._ticket = f"doctor-{secrets.token_hex(6)}"
        sampling = SamplingParams(
            max_tokens=max_tokens - len(prompt), temperature=0, seed=0, ignore_eos=True, logprobs=logprobs
        )
        self._frames = wire.encode_request(
            EngineCoreRequest("", prompt, None, sampling, None, time.time(), None, self._ticket, None)
        )
        self._links: dict[str, Link] = {}
        self._news: dict[str, asyncio.Queue[Output | pb.Event]] = {}

    @asynccontextmanager
    async def connected(self, addresses: Iterable[str]) -> AsyncIterator[None]:
        """Its workers let go of it when this ends."""
        tasks = []
        try:
            for address in addresses:
                await (link := Link(address)).open()
                self._links[link.info.id], self._news[link.info.id] = link, asyncio.Queue()
                tasks.append(asyncio.create_task(self._follow(link)))
            yield
        finally:
            for task in tasks:
                task.cancel()

    def start(self, worker: str, source: str = "", migrate: bool = False) -> None:
        """From the prompt alone, unless it is to `migrate`."""
        output = self.output if migrate else []
        start = pb.Start(request=self._frames, max_tokens=self._max_tokens, cold=True, examined=True)
        start.output_token_ids.extend(output)
        start.tokens = len(self.prompt) + len(output)
        start.source = source and self._links[source].address
        start.predecessor = self._ticket if migrate else ""
        self._links[worker].send(self._ticket, start)

    def retract(self, worker: str) -> None:
        self._links[worker].send(self._ticket, retract=True)

    async def until(self, worker: str, kind: pb.EventKind.ValueType) -> pb.Event:
        while not (event := await self._next(worker)) or event.kind != kind:
            pass
        return event

    async def advance(self, worker: str, tokens: int) -> None:
        goal = len(self.output) + tokens
        while len(self.output) < goal:
            await self._next(worker)

    async def checksums(self, worker: str) -> list[int]:
        """Of the prompt's full body blocks, as they lie in that worker's pool. Nothing is moved."""
        async with internal_channel(self._links[worker].address) as channel:
            place, found = PlaceServiceStub(channel), list[int]()
            with raise_from_status():
                region: Any = await place.Watch(WatchRequest()).read()
            request = ReadRequest(
                snapshot=self._ticket, boot_id=region.boot_id, known_tokens=len(self.prompt)
            )
            parts: Any = RemoteSource(place.Read(), request).parts()
            async with aclosing(parts):
                async for part in parts:
                    found += [block.checksum for block in part.blocks if block.name]
                    if part.ahead:
                        break
        return found

    async def _next(self, worker: str) -> pb.Event | None:
        _raise_if_ended(worker, news := await self._news[worker].get())
        if isinstance(news, pb.Event):
            return news
        rows: Any = news.logprobs
        self.output += news.core.new_token_ids
        self.logprobs.append(
            dict(zip(rows.logprob_token_ids[0].tolist(), rows.logprobs[0].tolist(), strict=True))
        )
        return None

    async def _follow(self, link: Link) -> None:
        queue = self._news[link.info.id]

        def hear(link: Link, report: pb.Report) -> None:
            for step in report.steps:
                for output in split_step(wire.decode_outputs(step.outputs)):
                    queue.put_nowait(output)
            for event in report.events:
                queue.put_nowait(event)

        await link.run(hear)
        queue.put_nowait(pb.Event(kind=pb.EVENT_KIND_FAILED, detail="it is out of reach"))


def _raise_if_ended(worker: str, news: Output | pb.Event) -> None:
    if isinstance(news, Output):
        if news.core.finished:
            raise SpecimenError("the answer ended too soon; try a shorter prompt")
    elif news.kind in _ENDS:
        raise SpecimenError(f"{worker} {_ENDS[news.kind]}: {news.detail}".removesuffix(": "))
