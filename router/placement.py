"""Which workers get a stream, in time that does not grow with their number. No I/O, no clock.

A worker's load is its last report plus what this router has asked of it since. That is a hint:
only a decoder's grant admits a stream, so routers need no lock and cannot overbook it.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from baton.v1.worker_pb2 import Load, WorkerInfo
from kvtransfer.layout import Footprint
from prefill.policy import LONG_STEPS
from router.forecast import Forecast
from router.stream import Stream

# A prefill worker gets prompts while it has less than this many steps of work: two in flight, and a
# full one to schedule the moment that the first ends.
BACKLOG_STEPS = 3


@dataclass(eq=False, slots=True)
class Member:
    info: WorkerInfo
    load: Load
    # This router's streams there. A dict, for a repeatable order.
    streams: dict[Stream, None] = field(default_factory=dict)
    # Those of them that its load does not count yet, with their tokens.
    asked: dict[Stream, int] = field(default_factory=dict)
    # A decoder's room beyond its streams' growth, as last forecast. It holds until one of them ends.
    headroom_blocks: float = math.inf

    @property
    def has_seat(self) -> bool:
        return self.load.running + len(self.asked) < self.info.max_requests


class _Ranking:
    """Workers by a score, lowest first."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, str]] = {}
        self.order = SortedList()

    def set(self, worker: str, score: float) -> None:
        if self._entries.get(worker) != (score, worker):
            self.discard(worker)
            self._entries[worker] = (score, worker)
            self.order.add((score, worker))

    def discard(self, worker: str) -> None:
        if entry := self._entries.pop(worker, None):
            self.order.remove(entry)


class Placement:
    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self.members: dict[str, Member] = {}
        # Prefill workers by the steps that a short or a long prompt would wait; decoders by room.
        self._waits = (_Ranking(), _Ranking())
        self._rooms = _Ranking()
        self._changed: dict[str, None] = {}
        self._roles = Counter[str]()
        self._footprint = Footprint(1, 0)
        self._long_tokens = 0

    def lacks(self) -> str | None:
        """A role that has no worker."""
        return "prefill" if not self._roles["prefill"] else "decode" if not self._roles["decode"] else None

    def is_long(self, stream: Stream) -> bool:
        return stream.tokens > self._long_tokens

    def join(self, info: WorkerInfo, load: Load) -> None:
        self.members[info.id] = Member(info, load)
        self._changed[info.id] = None
        self._roles[info.role] += 1
        if info.role == "decode":
            self._footprint = Footprint(info.block_tokens, info.window_blocks)
        else:
            self._long_tokens = LONG_STEPS * info.batch_tokens

    def leave(self, worker: str) -> list[Stream]:
        """Returns the streams that were there."""
        self._changed.pop(worker, None)
        for ranking in (*self._waits, self._rooms):
            ranking.discard(worker)
        member = self.members.pop(worker)
        self._roles[member.info.role] -= 1
        return list(member.streams)

    def report(self, worker: str, load: Load) -> None:
        member = self.members[worker]
        if load.running < member.load.running or load.room_blocks > member.load.room_blocks:
            member.headroom_blocks = math.inf
        member.load = load
        self._changed[worker] = None

    def bind(self, worker: str, stream: Stream) -> None:
        member = self.members[worker]
        member.streams[stream], member.asked[stream] = None, stream.tokens
        member.headroom_blocks -= self._footprint.blocks(stream.tokens)
        self._changed[worker] = None

    def acknowledged(self, worker: str, stream: Stream) -> None:
        self.members[worker].asked.pop(stream, None)
        self._changed[worker] = None

    def unbind(self, worker: str, stream: Stream) -> None:
        if member := self.members.get(worker):
            del member.streams[stream]
            member.headroom_blocks = math.inf
            self.acknowledged(worker, stream)

    def prefiller(self, long: bool) -> str | None:
        """The one with the shortest wait, if it can start the prompt within a few steps."""
        self._refresh()
        order = self._waits[long].order
        return order[0][1] if order and order[0][0] < BACKLOG_STEPS else None

    def decoder(self, stream: Stream, spared: int) -> str | None:
        """The one with the most room after the first `spared`, if the stream fits there as all grow.

        Only the decoder on top is forecast. If the stream does not fit, that one sinks in the ranking.
        """
        blocks, order = self._footprint.blocks(stream.tokens), self._rooms.order
        self._refresh()
        while len(order) > spared and blocks <= -(top := order[spared])[0]:
            member = self.members[worker := top[1]]
            member.headroom_blocks = self._room(member) - self._growth(member, stream)
            self._changed[worker] = None
            if blocks <= member.headroom_blocks:
                return worker
            self._refresh()
        return None

    def _refresh(self) -> None:
        for worker in self._changed:
            member = self.members[worker]
            if member.info.role == "decode":
                self._rooms.set(worker, -min(self._room(member), member.headroom_blocks))
            else:
                short, long = self._wait_steps(member) if member.has_seat else (math.inf, math.inf)
                self._waits[False].set(worker, short)
                self._waits[True].set(worker, long)
        self._changed.clear()

    def _room(self, member: Member) -> int:
        """What a decoder would grant, once it has granted what it has been asked."""
        if not member.has_seat:
            return 0
        room = member.load.room_blocks
        for tokens in member.asked.values():
            room -= self._footprint.blocks(tokens) + 1
        return room

    def _growth(self, member: Member, stream: Stream) -> int:
        """The blocks to leave free if the stream joins, beyond the one that a decoder keeps for each."""
        seats = member.load.running + len(member.asked) + 1
        if seats == 1:  # Any stream fits alone.
            return 0
        growth = self._forecast.growth_blocks([*member.streams, stream], self._footprint)
        # Other routers' streams are taken to grow like ours.
        return max(0, round(growth * max(1, seats / (len(member.streams) + 1))) - (seats - 1))

    def _wait_steps(self, member: Member) -> tuple[float, float]:
        """For a short prompt, which shares steps with a long one, and for a long prompt."""
        load, asked = member.load, member.asked.values()
        backlog = load.backlog_tokens + sum(asked)
        long = load.long_tokens + sum(tokens for tokens in asked if tokens > self._long_tokens)
        steps = backlog / member.info.batch_tokens
        return (1 + 2 * (backlog - long) / member.info.batch_tokens if long else steps), steps
