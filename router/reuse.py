"""Where a prompt starts, whom it waits for, and where it leaves prefixes. No I/O, no clock.

A prefix needs a tail, which is as large as over a thousand tokens of body. So one is kept only at the end
of a prompt, at the end of an answer, and where a prompt leaves an earlier one.
"""

from dataclasses import dataclass, field
from itertools import islice

from baton.v1 import worker_pb2 as pb
from kvtransfer.names import prefixes_in
from prefill.policy import WORTH_TOKENS
from router.index import PrefixIndex, SeenBlocks
from router.orders import Keep, Order
from router.placement import Placement
from router.stream import Stage, Stream

# A move takes as long as computing this many tokens, on one H200.
FETCH_TOKENS = 160
MAX_KEPT = 8
# How many prefixes, and how many places of each, are weighed for one prompt.
CHOICES = 4


@dataclass(slots=True)
class _Leader:
    """A prompt that is being computed."""

    stream: Stream
    ticket: str
    worker: str
    # It has passed this many blocks.
    passed: int
    # Those that wait for it, with the position of what they share.
    followers: dict[Stream, int] = field(default_factory=dict)
    # Counts down from its first token, which can overtake the news of what it has kept.
    ticks_left: int | None = None


class Reuse:
    def __init__(self, placement: Placement, orders: list[Order]) -> None:
        self._placement, self._orders = placement, orders
        self.worth_tokens, self.fetch_tokens = WORTH_TOKENS, FETCH_TOKENS
        self.index, self._seen = PrefixIndex(), SeenBlocks()
        self._leaders: dict[str, _Leader] = {}
        self._leader_of: dict[Stream, _Leader] = {}
        # By block, the prompt that will compute it.
        self._computing: dict[bytes, _Leader] = {}

    def look(self, stream: Stream) -> None:
        """Note what is held for it now."""
        stream.cached_tokens, stream.holders = 0, ()
        if stream.names and not stream.on_trial:
            blocks, places = next(self.index.find(stream.names), (0, ()))
            stream.cached_tokens, stream.holders = blocks * self._placement.block_tokens, places[:CHOICES]

    def queued(self, stream: Stream) -> None:
        self.look(stream)
        if stream.names:
            stream.seen_blocks, stream.last_decoder = self._seen.longest(stream.names)

    def follow(self, stream: Stream) -> bool:
        """Whether it should wait for a prompt that is computing its prefix. That one is told to keep it."""
        for blocks, leader in prefixes_in(self._computing, () if stream.failures else stream.names):
            other, position = leader.stream, blocks * self._placement.block_tokens
            if position - stream.skipped_tokens < self.worth_tokens:
                break
            if position not in other.keep and blocks < len(other.names):  # Its end is kept anyway.
                if len(other.keep) == MAX_KEPT or leader.ticks_left is not None:
                    continue
                other.keep += (position,)
                if other.stage is Stage.PREFILLING:
                    self._orders.append(Keep(leader.worker, leader.ticket, position))
            leader.followers[stream], self._leader_of[stream] = position, leader
            return True
        return False

    def placed(self, stream: Stream) -> None:
        size, names = self._placement.block_tokens, stream.names
        if not names or stream.on_trial:
            return
        seen_tokens = self._seen.add(names, stream.decoder) * size
        if stream.epoch > 1:  # It has seen itself.
            stream.keep = tuple(position for position in stream.keep if position > stream.cached_tokens)
        elif seen_tokens - stream.cached_tokens >= self.worth_tokens:
            stream.keep = (seen_tokens,)
        if (passed := stream.skipped_tokens // size) < len(names):
            leader = self._leaders[stream.ticket] = _Leader(stream, stream.ticket, stream.prefiller, passed)
            self._computing.update(dict.fromkeys(names[passed:], leader))

    def prefilled(self, stream: Stream) -> None:
        if leader := self._leaders.get(stream.ticket):
            leader.ticks_left = 1

    def worker_lost(self, worker: str) -> None:
        self.index.forget(worker)
        self._seen.forget(worker)

    def prefixes(self, stream: Stream) -> tuple[pb.Prefix, ...]:
        """Two places other than its prefill worker to start from, best first."""
        members, choices = self._placement.members, []
        near = members[stream.prefiller].load.stores[:1]
        for blocks, places in islice(self.index.find(() if stream.on_trial else stream.names), CHOICES):
            for place in {*places[:CHOICES], *filter(places.__contains__, near)} - {stream.prefiller}:
                cost = self.fetch_tokens
                if worker := members.get(place):  # It answers between two steps.
                    cost += 1 + min(worker.load.backlog_tokens, worker.info.batch_tokens) // 2
                if not worker or not worker.is_suspect:
                    position = blocks * self._placement.block_tokens
                    choices.append((cost - position, place not in near, place, position, cost))
        best = sorted(choices)[:2]
        return tuple(pb.Prefix(place=place, position=at, cost_tokens=cost) for *_, place, at, cost in best)

    # Each of these returns the streams that have no more to wait for.

    def passed(self, ticket: str, position: int, kept: bool) -> list[Stream]:
        """The positions of one step come in any order."""
        if not (leader := self._leaders.get(ticket)):
            return []
        names, blocks = leader.stream.names, position // self._placement.block_tokens
        if kept and 0 < blocks <= len(names):
            self.index.update(leader.worker, [names[blocks - 1]])
        return self._advance(leader, blocks, [one for one, at in leader.followers.items() if at == position])

    def withdrawn(self, stream: Stream) -> list[Stream]:
        if leader := self._leader_of.pop(stream, None):
            del leader.followers[stream]
        leader = self._leaders.get(stream.ticket)
        return self._give_up(leader) if leader and leader.ticks_left is None else []

    def tick(self) -> list[Stream]:
        released = []
        for leader in list(self._leaders.values()):
            if leader.ticks_left:
                leader.ticks_left -= 1
            elif leader.ticks_left == 0:
                released += self._give_up(leader)
        return released

    def _give_up(self, leader: _Leader) -> list[Stream]:
        return self._advance(leader, len(leader.stream.names), list(leader.followers))

    def _advance(self, leader: _Leader, blocks: int, released: list[Stream]) -> list[Stream]:
        for name in leader.stream.names[leader.passed : blocks]:
            if self._computing.get(name) is leader:
                del self._computing[name]
        leader.passed = max(leader.passed, blocks)
        for follower in released:
            del leader.followers[follower], self._leader_of[follower]
        if leader.passed >= len(leader.stream.names) and not leader.followers:
            del self._leaders[leader.ticket]
        return released
