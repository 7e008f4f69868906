"""A router's connections to the workers that the registry lists."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from baton.v1 import worker_pb2 as pb
from router.link import Link

logger = logging.getLogger(__name__)

REOPEN_S = 1


class Links(dict[str, Link]):
    """By worker id. A dead worker stays for as long as it is listed, since it may only be out of reach."""

    def __init__(
        self,
        on_join: Callable[[Link], None],
        on_report: Callable[[Link, pb.Report], None],
        on_loss: Callable[[Link], None],
        retired: Counter[str],
    ) -> None:
        """The totals of a worker that is gone are added to `retired`."""
        super().__init__()
        self._on_join, self._on_report, self._on_loss = on_join, on_report, on_loss
        self._listed: set[str] = set()
        self._closed = False
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._model: pb.WorkerInfo | None = None
        self._retired = retired

    async def connect(self, addresses: Iterable[str]) -> None:
        """Raises if any is out of reach or unlike the others."""
        links = [Link(address) for address in addresses]
        await asyncio.gather(*(link.open() for link in links))
        for link in links:
            self._check(link.info)
        for link in links:
            self._listed.add(link.address)
            self._join(link)
            self._tasks[link.address] = asyncio.create_task(self._follow(link.address, link))

    def follow(self, addresses: Iterable[str]) -> None:
        self._listed = set(() if self._closed else addresses)
        for address in self._listed - self._tasks.keys():
            self._tasks[address] = asyncio.create_task(self._follow(address))

    def addressed(self, prefix: pb.Prefix) -> pb.Prefix:
        """Routers know a worker by its id, and other workers know it by its address."""
        if link := self.get(prefix.place):
            prefix.place = link.address
        return prefix

    def close(self) -> None:
        """Sends nothing more, not even what has been queued."""
        self._closed = True
        for task in self._tasks.values():
            task.cancel()

    async def _follow(self, address: str, link: Link | None = None) -> None:
        while link or address in self._listed:
            if link := link or await self._open(address):
                await link.run(self._on_report)
                self._on_loss(link)
            link = None
            await asyncio.sleep(REOPEN_S)
        del self._tasks[address]
        self._retire(address)

    async def _open(self, address: str) -> Link | None:
        with suppress(ConnectionError):
            await (link := Link(address)).open()
            try:
                self._check(link.info)
            except ValueError as error:
                logger.error("Not using %s: %s", link.info.id, error)
                await link.close()
                return None
            self._retire(address, but=link.info.id)
            self._join(link)
            return link
        return None

    def _join(self, link: Link) -> None:
        self[link.info.id] = link
        self._on_join(link)

    def _retire(self, address: str, but: str = "") -> None:
        for worker in [worker for worker, link in self.items() if link.address == address and worker != but]:
            self._retired.update(dict(self.pop(worker).load.counters))

    def _check(self, info: pb.WorkerInfo) -> None:
        model = self._model = self._model or info
        if (namesake := self.get(info.id)) and namesake.alive:
            raise ValueError(f"the worker at {namesake.address} has the same id")
        for name in sorted({*model.fingerprint, *info.fingerprint}):  # Settings sort before their effects.
            if (ours := model.fingerprint.get(name)) != (theirs := info.fingerprint.get(name)):
                raise ValueError(f"{model.id} and {info.id} differ in {name}: {ours} and {theirs}")
