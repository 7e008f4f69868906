"""The checks that a router fails a stream only with cause, and a poisonous one in time and alone.

They go by the faults that really happened.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from deploy.simulator.client import Client
from deploy.simulator.world import ViolationError, World
from router.dispatcher import TICK_S
from router.stream import Stream
from router.trials import MAX_FAILURES, SOUND_TOKENS


@dataclass(slots=True)
class _Row:
    """The faults that a stream has met since it last came some way."""

    faults: int = 0
    tokens: int = 0
    # All were the work of another of this router's streams, which a trial must keep away.
    is_bystander: bool = True


class Blame:
    def __init__(self, world: World) -> None:
        self._world = world
        self._rows: dict[int, _Row] = {}
        self._kills = Counter[Stream]()
        self._lacking_since_s = world.clock.now_s

    def fault(self, client: Client, by_neighbour: bool = False) -> None:
        row = self._rows.get(client.number)
        if row is None or client.tokens > row.tokens + 2 * SOUND_TOKENS:
            row = self._rows[client.number] = _Row()
        row.faults, row.tokens = row.faults + 1, client.tokens
        row.is_bystander &= by_neighbour

    def killed_a_worker(self, stream: Stream) -> None:
        self._kills[stream] += 1
        if self._kills[stream] > MAX_FAILURES:
            raise ViolationError(f"request {stream.id} has killed {self._kills[stream]} workers")

    def check_apart(self, worker: str, streams: Iterable[Stream]) -> None:
        if sum(stream.on_trial for stream in streams) > 1:
            raise ViolationError(f"{worker} has two streams on trial")

    def roles(self, count: int) -> None:
        """The router now has workers of this many roles."""
        now_s = self._world.clock.now_s
        self._lacking_since_s = min(self._lacking_since_s, now_s) if count < 2 else math.inf

    def check(self, client: Client, reason: str) -> None:
        world, row = self._world, self._rows.get(client.number, _Row())
        if world.clock.now_s - self._lacking_since_s >= world.scenario.health.outage_s - TICK_S:
            world.counts["failures by an outage"] += 1
        elif row.faults >= MAX_FAILURES and not row.is_bystander:
            world.counts["failures by poison" if client.request.poison else "failures by faults"] += 1
        else:
            raise ViolationError(f"request {client.number} failed without cause: {reason}")
