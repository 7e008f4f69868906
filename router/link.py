"""A router's connection to one worker."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import grpc

from baton.rpc import internal_channel
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerServiceStub

logger = logging.getLogger(__name__)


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
        if not isinstance(hello, pb.Report):
            await self.close()
            raise ConnectionError(f"the worker at {self.address} is stopping")
        self.info, self.load = hello.info, hello.load

    def send(self, ticket: str, start: pb.Start | None = None, **fields: Any) -> None:
        """Takes the fields of a `Command`. What gathers during one write leaves in the next."""
        self._commands.commands.add(ticket=ticket, start=start, **fields)
        self._news.set()

    async def run(self, on_report: Callable[["Link", pb.Report], None]) -> None:
        """Returns when the worker is lost."""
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
