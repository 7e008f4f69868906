"""A pool's physical blocks, counted from the layout's groups and never from a policy's ledger."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache

from deploy.simulator.clock import Clock
from deploy.simulator.world import ViolationError
from kvtransfer.layout import Layout


@dataclass(eq=False, slots=True)
class Resident:
    """One request on one engine."""

    ticket: str
    request: int
    # Its tokens so far, the last of them, and how many it has at its end.
    tokens: int
    last_token: int
    end_tokens: int
    # Its leading body blocks that other requests have too.
    common_blocks: int
    # The tokens of its steps that have ended, and of those in flight as well.
    settled: int = 0
    scheduled: int = 0
    blocks: int = 0
    # Its full body blocks as it was loaded.
    rows: list[int] = field(default_factory=list)
    paused: bool = False
    pausers: set[object] = field(default_factory=set)
    # Counts the times that it left the engine.
    departures: int = 0
    gone: bool = False


@cache
def _block_counter(layout: Layout) -> Callable[[int, int], int]:
    @lru_cache(maxsize=1 << 18)
    def count(settled: int, scheduled: int) -> int:
        return sum(group.held(scheduled).stop - group.held(settled).start for group in layout.groups)

    return count


class BlockPool:
    def __init__(self, name: str, total_blocks: int, layout: Layout, clock: Clock) -> None:
        self._name, self._layout, self._clock = name, layout, clock
        self.total_blocks = self.free_blocks = total_blocks
        # The blocks that a request holds with these tokens settled and scheduled.
        self.blocks_at = _block_counter(layout)
        self._residents: set[Resident] = set()
        self._holders = Counter[int]()
        self._common_rows: list[int] = []
        self._row_numbers = itertools.count()
        self.block_seconds, self._metered_s = 0.0, clock.now_s

    @property
    def shared_blocks(self) -> int:
        """How many more blocks its requests would hold if they shared none."""
        return self._holders.total() - len(self._holders)

    def grow(self, resident: Resident, scheduled: int) -> bool:
        """Free the windows behind its settled tokens, and take blocks for a step if there are enough."""
        blocks = self.blocks_at(resident.settled, scheduled)
        if blocks - resident.blocks > self.free_blocks:
            return False
        if not resident.blocks:
            self._residents.add(resident)
        self.free_blocks -= blocks - resident.blocks
        resident.blocks, resident.scheduled = blocks, scheduled
        return True

    def allocate(self, resident: Resident, position: int, tail: bool = True) -> bool:
        """Take the blocks of a snapshot or of its body, sharing the common ones that are here."""
        body_blocks = position // self._layout.block_tokens
        shared = self._common_rows[: min(resident.common_blocks, body_blocks)]
        blocks = self.blocks_at(position, position) if tail else body_blocks
        if blocks - len(shared) > self.free_blocks:
            return False
        self.meter()
        self._residents.add(resident)
        self.free_blocks -= blocks - len(shared)
        fresh = itertools.islice(self._row_numbers, body_blocks - len(shared))
        resident.blocks, resident.rows = blocks, [*shared, *fresh]
        resident.settled = resident.scheduled = position
        self._holders.update(resident.rows)
        return True

    def add_tail(self, resident: Resident, position: int) -> bool:
        """Take the rest of a snapshot that has its body, which may have grown since."""
        if self.blocks_at(position, position) - resident.blocks > self.free_blocks:
            return False
        resident.settled = position
        return self.grow(resident, position)

    def publish(self, resident: Resident) -> None:
        self._common_rows += resident.rows[len(self._common_rows) : resident.common_blocks]

    def free(self, resident: Resident) -> None:
        self.meter()
        self._residents.discard(resident)
        self.free_blocks += resident.blocks
        for row in resident.rows:
            self._holders[row] -= 1
            if self._holders[row]:
                self.free_blocks -= 1
            else:
                del self._holders[row]
        self._common_rows = list(itertools.takewhile(self._holders.__contains__, self._common_rows))
        resident.blocks, resident.rows = 0, []
        held = sum(other.blocks for other in self._residents) - self.shared_blocks
        if self.free_blocks < 0 or self.free_blocks + held != self.total_blocks:
            raise ViolationError(f"{self._name} has {self.free_blocks} free and {held} held blocks")

    def meter(self) -> None:
        now_s = self._clock.now_s
        self.block_seconds += (self.total_blocks - self.free_blocks) * (now_s - self._metered_s)
        self._metered_s = now_s
