"""A router's copy of the registry. It never waits for Redis to answer a question."""

import asyncio
import logging
import time
from collections.abc import Callable

from baton.registry import Membership, Order, Registry, RegistryError
from router.meter import Meter

logger = logging.getLogger(__name__)

SYNC_S = 0.5
# The supervisor calls several times a second.
SUPERVISOR_AWAY_S = 5


class Directory:
    """Takes the newest membership from the supervisor or the registry, and puts it where it is missing."""

    def __init__(self, registry: Registry, on_change: Callable[[], None], meter: Meter) -> None:
        self.membership = Membership()
        self.orders: list[Order] = []
        self._registry = registry
        self._on_change = on_change
        self._meter = meter
        self._supervised_s = float("-inf")

    @property
    def supervised(self) -> bool:
        return time.monotonic() - self._supervised_s < SUPERVISOR_AWAY_S

    def hear_supervisor(self, membership: Membership) -> None:
        self._supervised_s = time.monotonic()
        self._consider(membership)

    async def submit(self, order: Order) -> None:
        """Raises `RegistryError` if the order may not have been kept."""
        await self._registry.submit(order)
        self.orders = await self._registry.orders()

    async def sync(self) -> None:
        ledgers = []
        try:
            ledgers = await self._registry.trade(self._meter.write())
        finally:
            self._meter.read(ledgers)  # Even none: the streams of a silent router stop counting.
        shared = await self._registry.membership() or Membership()
        self._consider(shared)
        if shared.version < self.membership.version:
            await self._registry.publish(self.membership)
        self.orders = await self._registry.orders()
        for order in self.orders:
            if order.id in self.membership.obeyed:
                await self._registry.remove(order)

    async def keep_in_sync(self) -> None:
        failing = False
        while True:
            try:
                await self.sync()
            except RegistryError as error:
                if not failing:
                    logger.warning("Serving on without the registry: %s", error)
                failing = True
            else:
                if failing:
                    logger.warning("The registry is back")
                failing = False
            await asyncio.sleep(SYNC_S)

    def _consider(self, membership: Membership) -> None:
        if membership.version > self.membership.version:
            self.membership = membership
            self._on_change()
