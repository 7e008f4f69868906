"""A router's connection to one worker."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import grpc

from baton.rpc import internal_channel
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceStub

logger = logging.getLogger(__name__)

REOPEN_S = 1


class Link:
    def __init__(self, address: str) -> None:
        self.address = address
        self.alive = True
        self.info, self.load = pb.WorkerInfo(), pb.Load()
        self._channel = internal_channel(address)
        self._call = WorkerServiceStub(self._channel).Session()
        self._commands = pb.Commands()
        self._news = asyncio.Event()

    async def open(self) -> None:
        try:
            hello = await self._call.read()
        except grpc.aio.AioRpcError as error:
            await self.close()
            raise ConnectionError(f"cannot reach the worker at {self.address}: {error.details()}") from None
        assert isinstance(hello, pb.Report)
        self.info, self.load = hello.info, hello.load

    async def reopened(self) -> "Link":
        """A new link to the same worker, once it answers again. It may only have been out of reach."""
        while True:
            await asyncio.sleep(REOPEN_S)
            with suppress(ConnectionError):
                await (link := Link(self.address)).open()
                if link.info == self.info:
                    return link
                await link.close()

    def send(self, ticket: str, start: pb.Start | None = None) -> None:
        """Start a ticket or cancel it. What gathers during one write leaves in the next."""
        self._commands.commands.add(ticket=ticket, start=start)
        self._news.set()

    async def run(self, on_report: Callable[["Link", pb.Report], None]) -> None:
        """Returns when the worker is lost. Ending the call ends all that it was doing for us."""
        writer = asyncio.create_task(self._write())
        try:
            while isinstance(report := await self._call.read(), pb.Report):
                self.load = report.load
                on_report(self, report)
        except grpc.aio.AioRpcError as error:
            logger.warning("Lost %s: %s", self.info.id, error.details())
        except Exception:
            logger.exception("Cannot follow %s", self.info.id)
        finally:
            self.alive = False
            writer.cancel()
            await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def _write(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            commands, self._commands = self._commands, pb.Commands()
            await self._call.write(commands)
