"""What a worker has to tell one router."""

import asyncio
from collections.abc import Awaitable, Callable

from vllm.v1.engine import EngineCoreOutputs

from baton.v1.worker_pb2 import Event, Load, Report
from engine import wire


class RouterSession:
    def __init__(self, index: int) -> None:
        # vLLM sorts each step's outputs by this.
        self.index = index
        self.closed = self._writing = False
        self._report = Report()
        self._news = asyncio.Event()

    @property
    def has_news(self) -> bool:
        """Tokens or events that the transport has not taken yet."""
        return self._writing or bool(self._report.steps or self._report.events)

    def step(self, outputs: EngineCoreOutputs) -> None:
        self._report.steps.add(outputs=wire.encode_outputs(outputs))
        self._news.set()

    def event(self, event: Event) -> None:
        self._report.events.append(event)
        self._news.set()

    def load_changed(self) -> None:
        self._news.set()

    async def send(self, write: Callable[[Report], Awaitable[None]], load: Callable[[], Load]) -> None:
        """Send reports for ever. What gathers during one write leaves in the next."""
        told = None
        while True:
            await self._news.wait()
            self._news.clear()
            report, self._report = self._report, Report()
            report.load.CopyFrom(load())
            if report.steps or report.events or report.load != told:
                told, self._writing = report.load, True
                await write(report)
                self._writing = False
