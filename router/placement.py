"""Which workers get a stream, in time that hardly grows with their number. No I/O, no clock.

A worker's load is its last report plus what this router has asked of it since. That is a hint:
only a decoder's grant admits a stream, so routers need no lock and cannot overbook it.
"""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain

from baton.v1.worker_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_SUSPECT, Load, WorkerInfo
from kvtransfer.layout import Footprint
from prefill.policy import LONG_STEPS
from router.forecast import Forecast
from router.stream import Stream

# A prefill worker gets prompts while it has less than this many steps of work: two in flight, and a
# full one to schedule the moment that the first ends.
BACKLOG_STEPS = 3
# To be near its prefix, a prompt may wait this many steps longer, on a worker that has been given this
# many steps more. A fetch is cheap, so nearness is worth little.
NEAR_WAIT_STEPS, NEAR_SERVED_STEPS = 0.5, 16


@dataclass(eq=False, slots=True)
class Member:
    info: WorkerInfo
    load: Load
    # This router's streams there. A dict, for a repeatable order.
    streams: dict[Stream, None] = field(default_factory=dict)
    # Those of them that its load does not count yet, with their tokens.
    asked: dict[Stream, int] = field(default_factory=dict)
    # The tickets that it has been asked to hand over, until it answers.
    adopting: set[str] = field(default_factory=set)
    # A decoder's room beyond its streams' growth, as last forecast. It holds until one of them ends.
    headroom_blocks: float = math.inf
    # The tokens that it has been given. Among equals, the one with the fewest is next.
    served: int = 0
    silent_ticks: int = 0
    # It has been silent for too long, or says so itself.
    is_suspect: bool = False
    is_ready: bool = False

    @property
    def has_seat(self) -> bool:
        return self.load.running + len(self.asked) < self.info.max_requests


class _Ranking:
    """Workers by a score, lowest first."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, int, str]] = {}
        self._order: list[tuple[float, int, str]] = []

    def set(self, worker: str, score: float, served: int) -> None:
        if self._entries.get(worker) != (entry := (score, served, worker)):
            self.discard(worker)
            self._entries[worker] = entry
            bisect.insort(self._order, entry)

    def score(self, worker: str) -> float:
        return self._entries.get(worker, (math.inf,))[0]

    def discard(self, worker: str) -> None:
        if entry := self._entries.pop(worker, None):
            del self._order[bisect.bisect_left(self._order, entry)]

    def best(self, skipped: int, shunned: Collection[str]) -> tuple[float, str]:
        """After the first `skipped`. Its score is infinite if there is none."""
        for index in range(skipped, len(self._order)):
            if (entry := self._order[index])[2] not in shunned:
                return entry[0], entry[2]
        return math.inf, ""


class Placement:
    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self.members: dict[str, Member] = {}
        # Prefill workers by the steps that a short or a long prompt would wait; decoders by room.
        self._waits = (_Ranking(), _Ranking())
        self._rooms = _Ranking()
        self._changed: dict[str, None] = {}
        self._roles = Counter[str]()
        # By role, the workers that take new streams.
        self.ready = Counter[str]()
        # The decoders whose streams must migrate.
        self.draining: dict[str, None] = {}
        # By store, the prefill workers of its node.
        self._neighbours: dict[str, dict[str, None]] = {}
        self._footprint = Footprint(1, 0)
        self._long_tokens = 0

    @property
    def block_tokens(self) -> int:
        return self._footprint.block_tokens

    def lacks(self) -> str | None:
        """A role that has no worker."""
        return "prefill" if not self._roles["prefill"] else "decode" if not self._roles["decode"] else None

    def has_peer(self, worker: str) -> bool:
        """It takes new streams, and so does another of its role."""
        member = self.members.get(worker)
        return member is not None and member.is_ready and self.ready[member.info.role] > 1

    def is_long(self, stream: Stream) -> bool:
        return stream.prefill_tokens > self._long_tokens

    def join(self, info: WorkerInfo, load: Load) -> None:
        peers = (member.served for member in self.members.values() if member.info.role == info.role)
        self.members[info.id] = Member(info, Load(), served=min(peers, default=0))
        self.report(info.id, load)
        self._roles[info.role] += 1
        # A stream's last token needs no decoder, so prefixes can be counted before any has joined.
        if info.role == "decode" or not self._roles["decode"]:
            self._footprint = Footprint(info.block_tokens, info.window_blocks)
        if info.role == "prefill":
            self._long_tokens = LONG_STEPS * info.batch_tokens

    def leave(self, worker: str) -> Member:
        self._changed.pop(worker, None)
        member = self.members.pop(worker)
        self._judge(member, suspect=True)
        self._move_house(member, Load())
        self._roles[member.info.role] -= 1
        return member

    def suspects(self, max_silent_ticks: int) -> Iterator[Member]:
        """Call it once a tick."""
        for member in self.members.values():
            member.silent_ticks += 1
            if member.silent_ticks > max_silent_ticks:
                self._judge(member, suspect=True)
        return (member for member in self.members.values() if member.is_suspect)

    def report(self, worker: str, load: Load) -> None:
        member = self.members[worker]
        if load.running < member.load.running or load.room_blocks > member.load.room_blocks:
            member.headroom_blocks = math.inf
        if member.info.role == "prefill" and load.stores[:1] != member.load.stores[:1]:
            self._move_house(member, load)
        member.load, member.silent_ticks = load, 0
        if load.state or not member.is_ready:
            self._judge(member, suspect=load.state == WORKER_STATE_SUSPECT)
        self._changed[worker] = None

    def bind(self, worker: str, stream: Stream) -> None:
        member = self.members[worker]
        member.streams[stream] = None
        member.asked[stream] = stream.tokens if member.info.role == "decode" else stream.prefill_tokens
        member.served += member.asked[stream]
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

    def prefiller(self, long: bool, shunned: Collection[str] = ()) -> str | None:
        """The one with the shortest wait, if it can start the prompt within a few steps."""
        self._refresh()
        steps, worker = self._waits[long].best(0, shunned)
        return worker if steps < BACKLOG_STEPS else None

    def nearer(self, best: str, stream: Stream, shunned: Collection[str] = ()) -> str:
        """A prefill worker that holds its prefix, or whose node does, if it is nearly as free as `best`."""
        if stream.cached_tokens < stream.prefill_tokens or best in stream.holders:
            return best
        waits, members = self._waits[self.is_long(stream)], self.members
        most_steps = waits.score(best) + NEAR_WAIT_STEPS
        most_served = members[best].served + NEAR_SERVED_STEPS * members[best].info.batch_tokens
        neighbours = (worker for place in stream.holders for worker in self._neighbours.get(place, ()))
        for worker in chain(stream.holders, neighbours):
            if (
                waits.score(worker) <= most_steps
                and members[worker].served <= most_served
                and worker not in shunned
            ):
                return worker
        return best

    def decoder(self, stream: Stream, spared: int, shunned: Collection[str] = ()) -> str | None:
        """The one with the most room after the first `spared`, if the stream fits there as all grow.

        Only the decoder on top is forecast. If the stream does not fit, that one sinks in the ranking.
        Blocks that its last decoder need not be sent count as room there.
        """
        blocks = self._footprint.blocks(stream.tokens)
        self._refresh()
        last = "" if spared or shunned or stream.epoch else stream.last_decoder
        while blocks <= -(top := self._rooms.best(spared, shunned))[0]:
            room, shared = -self._rooms.score(last), stream.seen_blocks
            is_nearer = (
                blocks <= room >= -top[0] - shared and 2 * shared >= blocks - self._footprint.window_blocks
            )
            member = self.members[worker := last if is_nearer else top[1]]
            member.headroom_blocks = self._room(member) - self._growth(member, stream)
            self._changed[worker] = None
            if blocks <= member.headroom_blocks:
                return worker
            self._refresh()
        return None

    def _move_house(self, member: Member, load: Load) -> None:
        for store in member.load.stores[:1] if member.info.role == "prefill" else ():
            del self._neighbours[store][member.info.id]
            if not self._neighbours[store]:
                del self._neighbours[store]
        for store in load.stores[:1]:
            self._neighbours.setdefault(store, {})[member.info.id] = None

    def _judge(self, member: Member, suspect: bool) -> None:
        worker, role = member.info.id, member.info.role
        draining = not suspect and member.load.state == WORKER_STATE_DRAINING
        ready = not suspect and not draining
        self.ready[role] += ready - member.is_ready
        member.is_suspect, member.is_ready = suspect, ready
        if draining and role == "decode":
            self.draining[worker] = None
        else:
            self.draining.pop(worker, None)
        if not ready:
            for ranking in (*self._waits, self._rooms):
                ranking.discard(worker)

    def _refresh(self) -> None:
        for worker in self._changed:
            if not (member := self.members[worker]).is_ready:
                continue
            if member.info.role == "decode":
                self._rooms.set(worker, -min(self._room(member), member.headroom_blocks), member.served)
            else:
                short, long = self._wait_steps(member) if member.has_seat else (math.inf, math.inf)
                self._waits[False].set(worker, short, member.served)
                self._waits[True].set(worker, long, member.served)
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
