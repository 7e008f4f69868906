"""Who holds a decoder's pool. No I/O, no clock: events in, decisions out.

Each request has a seat, charged with the most blocks that it can hold a few tokens from now.
While the charges fit the pool, no step runs short. When growth overdraws it, the request that has
run longest is retracted to the store; when a retracted one has waited its turn, others make room.

    RESERVED -> RUNNING -> LEAVING -> STORED -> LOADING -> RUNNING ...
        |          ^----------'  (the store is full, and the pool can do without the room)
        '-> REVOKED  (a stored request needs the room, and no running one is left to make it)
"""

import enum
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtransfer.layout import Footprint, blocks_for

# A retraction takes a few steps. Charging ahead lets it end before its blocks are needed.
AHEAD_STEPS = 16
# A checkpoint is ordered this many steps before its position, which it must not miss.
NOTICE_STEPS = 8


class Stage(enum.IntEnum):
    # Its prompt is on a prefill worker, which can take minutes.
    RESERVED = enum.auto()
    REVOKED = enum.auto()
    LOADING = enum.auto()
    # It has produced a token since it was loaded, so retracting it cannot starve it.
    RUNNING = enum.auto()
    LEAVING = enum.auto()
    STORED = enum.auto()


# Seats that will soon free their blocks, or can be made to.
_MOVING = (Stage.RUNNING, Stage.LEAVING, Stage.LOADING, Stage.REVOKED)


@dataclass(eq=False, slots=True)
class Seat:
    ticket: str
    tokens: int
    max_tokens: int
    stage: Stage = Stage.RESERVED
    blocks: int = 0
    # Body blocks that other seats may hold too.
    rows: Sequence[int] = ()
    stalled_since_s: float = 0
    # The position of its next checkpoint.
    boundary: float = math.inf


@dataclass
class Decisions:
    retract: list[str] = field(default_factory=list)
    restore: list[str] = field(default_factory=list)
    # To end as evicted, so that their routers place them again.
    revoke: list[str] = field(default_factory=list)
    # Each with the position at which to take it.
    checkpoint: list[tuple[str, int]] = field(default_factory=list)


class DecodePolicy:
    def __init__(
        self,
        blocks: int,
        max_requests: int,
        footprint: Footprint,
        max_stall_s: float,
        checkpoint_tokens: int = 0,
        step_tokens: int = 1,
    ) -> None:
        """`step_tokens` is the most that one step adds to a stream."""
        self._ahead_tokens, self._notice_tokens = AHEAD_STEPS * step_tokens, NOTICE_STEPS * step_tokens
        self._spare, self._max_requests, self._footprint = blocks, max_requests, footprint
        # The other half is for saving the victims, loading the stream and its first step.
        self._turn_s = max_stall_s / 2
        self._seats: dict[str, Seat] = {}
        # Each in the order in which its seats entered it.
        self._stages: dict[Stage, dict[str, Seat]] = {stage: {} for stage in Stage}
        self._holders = Counter[int]()
        self._store_full_until_s = 0.0
        self._checkpoint_tokens = checkpoint_tokens
        self._due: list[tuple[str, int]] = []

    @property
    def retracted(self) -> int:
        return len(self._stages[Stage.STORED])

    @property
    def room_blocks(self) -> int:
        """The most that a new request would be granted. Retracted streams come first."""
        if (
            self._stages[Stage.LEAVING]
            or self._stages[Stage.STORED]
            or len(self._seats) >= self._max_requests
        ):
            return 0
        return max(0, self._spare - len(self._seats))  # Leave each seat its next body block.

    def admit(self, ticket: str, tokens: int, max_tokens: int, migrating: bool = False) -> bool:
        seat = Seat(ticket, tokens, max_tokens)
        if self._footprint.blocks(tokens) > self.room_blocks:
            return False
        self._seats[ticket] = self._stages[Stage.RESERVED][ticket] = seat
        self._charge(seat, self._need(seat))
        if not migrating:
            self._plan_checkpoints(seat, tokens)
        return True

    def arrived(self, ticket: str, tokens: int) -> None:
        """A stream that migrates goes on growing at its source after it is admitted."""
        seat = self._seats[ticket]
        seat.tokens = tokens
        self._charge(seat, self._need(seat))
        self._plan_checkpoints(seat, tokens + self._notice_tokens // 2)

    def allocated(self, ticket: str, rows: Sequence[int]) -> None:
        """A loading seat has these body blocks. Those that another seat holds are charged once."""
        self._seats[ticket].rows = rows
        self._spare += sum(row in self._holders for row in rows)
        self._holders.update(rows)
        self._order_checkpoint(self._seats[ticket])

    def advanced(self, ticket: str, tokens: int) -> None:
        if (seat := self._seats.get(ticket)) is None:  # It was evicted with a step in flight.
            return
        seat.tokens += tokens
        if seat.stage is not Stage.RUNNING and seat.stage is not Stage.LEAVING:
            self._enter(seat, Stage.RUNNING)
        self._charge(seat, self._need(seat))
        self._order_checkpoint(seat)

    def retract(self, ticket: str, now_s: float) -> bool:
        """Make a seat a victim, if it is running."""
        if seat := self._stages[Stage.RUNNING].get(ticket):
            seat.stalled_since_s = now_s
            self._enter(seat, Stage.LEAVING)
        return seat is not None

    def saved(self, ticket: str) -> None:
        seat = self._seats[ticket]
        self._vacate(seat)
        self._enter(seat, Stage.STORED)

    def may_stay(self, ticket: str, now_s: float) -> bool:
        """A victim could not be saved. If it may not stay, its cache is dropped and its seat removed."""
        self._store_full_until_s = now_s + self._turn_s
        if self._spare < 0:
            self.remove(ticket)
            return False
        self._enter(self._seats[ticket], Stage.RUNNING)
        return True

    def remove(self, ticket: str) -> None:
        if seat := self._seats.pop(ticket, None):
            self._vacate(seat)
            del self._stages[seat.stage][ticket]

    def decide(self, now_s: float) -> Decisions:
        decisions = Decisions()
        if self._due:
            decisions.checkpoint, self._due = self._due, []
        stored = self._stages[Stage.STORED]
        if self._spare >= 0 and not stored:
            return decisions
        for seat in list(stored.values()):
            if self._need(seat) > self._spare:
                break
            self._enter(seat, Stage.LOADING)
            self._charge(seat, self._need(seat))
            decisions.restore.append(seat.ticket)
        short = -self._spare
        if now_s >= self._store_full_until_s:
            overdue = (seat for seat in stored.values() if now_s - seat.stalled_since_s >= self._turn_s)
            short += sum(map(self._need, overdue))
        if short > 0:
            short -= sum(map(self._yield, self._stages[Stage.LEAVING].values()))
        while short > 0 and self._stages[Stage.RUNNING]:
            seat = next(iter(self._stages[Stage.RUNNING].values()))
            short -= self._yield(seat)
            self.retract(seat.ticket, now_s)
            decisions.retract.append(seat.ticket)
        if stored and not any(self._stages[stage] for stage in _MOVING):
            seat = next(reversed(self._stages[Stage.RESERVED].values()))
            self._enter(seat, Stage.REVOKED)
            decisions.revoke.append(seat.ticket)
        return decisions

    def _plan_checkpoints(self, seat: Seat, earliest: int) -> None:
        if self._checkpoint_tokens:  # The first comes soon, for it saves the whole prompt.
            seat.boundary = blocks_for(earliest, size := self._footprint.block_tokens) * size

    def _order_checkpoint(self, seat: Seat) -> None:
        if seat.tokens + self._notice_tokens > seat.boundary:
            if seat.boundary < seat.max_tokens:  # The last is of use too: the next turn starts from it.
                self._due.append((seat.ticket, int(seat.boundary)))
            seat.boundary += self._checkpoint_tokens

    def _need(self, seat: Seat) -> int:
        return self._footprint.blocks(min(seat.tokens + self._ahead_tokens, seat.max_tokens))

    def _yield(self, seat: Seat) -> int:
        """The blocks that its leaving frees."""
        return seat.blocks - sum(self._holders[row] > 1 for row in seat.rows)

    def _charge(self, seat: Seat, blocks: int) -> None:
        self._spare += seat.blocks - blocks
        seat.blocks = blocks

    def _vacate(self, seat: Seat) -> None:
        self._spare += self._yield(seat)
        for row in seat.rows:
            self._holders[row] -= 1
            if not self._holders[row]:
                del self._holders[row]
        seat.blocks, seat.rows = 0, ()

    def _enter(self, seat: Seat, stage: Stage) -> None:
        del self._stages[seat.stage][seat.ticket]
        seat.stage = stage
        self._stages[stage][seat.ticket] = seat
