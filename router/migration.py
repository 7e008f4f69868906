"""Which running streams move to another decoder. No I/O, no clock.

1. The new decoder is asked for room under a new ticket, and reads the snapshot from the old one.
2. The old one's tokens are delivered until it says that the stream has left. The new one's wait.
3. Until then, any failure cancels the new ticket alone, and the stream goes on where it is.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from baton.v1 import worker_pb2 as pb
from router.orders import Cancel, Order, Start
from router.placement import Placement
from router.stream import Stage, Stream

# Streams that leave one draining decoder at a time, and that enter one decoder.
# More would lengthen each other's pauses.
DRAIN_AT_ONCE, ARRIVALS_AT_ONCE = 8, 2
RETRY_TICKS = 4


@dataclass(slots=True)
class Migration:
    stream: Stream
    source: str
    decoder: str
    ticket: str
    started_tick: int
    # The new decoder's outputs.
    early: list[Any] = field(default_factory=list)


class Migrations:
    def __init__(self, placement: Placement, orders: list[Order]) -> None:
        self._placement, self._orders = placement, orders
        self.by_ticket: dict[str, Migration] = {}
        self.by_stream: dict[Stream, Migration] = {}
        self._leaving = Counter[str]()

    def drain(self, tick: int) -> bool:
        """Move streams off the draining decoders. Returns whether any lacks a place."""
        lacking = [not self._relieve(worker, DRAIN_AT_ONCE, tick) for worker in self._placement.draining]
        return any(lacking)

    def spread(self, tick: int) -> None:
        """Move a stream off each decoder whose streams take turns, if another has room."""
        for worker, member in self._placement.members.items():
            if member.load.retracted and member.load.state == pb.WORKER_STATE_READY:
                self._relieve(worker, 1, tick)

    def complete(self, stream: Stream) -> Migration | None:
        if migration := self.by_stream.pop(stream, None):
            del self.by_ticket[migration.ticket]
            self._leaving -= Counter([migration.source])
        return migration

    def abort(self, stream: Stream, tick: int) -> None:
        if migration := self.complete(stream):
            self._placement.unbind(migration.decoder, stream)
            self._orders.append(Cancel(migration.decoder, migration.ticket))
            stream.due_tick = tick + RETRY_TICKS

    def _busy_decoders(self) -> set[str]:
        arriving = Counter(migration.decoder for migration in self.by_ticket.values())
        return {decoder for decoder, count in arriving.items() if count >= ARRIVALS_AT_ONCE}

    def _relieve(self, worker: str, at_once: int, tick: int) -> bool:
        """The shortest go first, as they fit most easily. False if one of them fits nowhere."""
        if (count := at_once - self._leaving[worker]) <= 0:
            return True
        movable = [
            stream
            for stream in self._placement.members[worker].streams
            if stream.stage is Stage.DECODING
            and stream.decoder == worker
            and stream.has_stepped
            and not stream.on_trial
            and stream.due_tick <= tick
            and stream not in self.by_stream
        ]
        for stream in sorted(movable, key=lambda stream: stream.tokens)[:count]:
            busy = self._busy_decoders()
            if not (decoder := self._placement.decoder(stream, 0, busy)):
                return bool(busy)
            migration = Migration(stream, worker, decoder, stream.next_ticket(), tick)
            self.by_ticket[migration.ticket] = self.by_stream[stream] = migration
            self._leaving[worker] += 1
            self._placement.bind(decoder, stream)
            self._orders.append(Start(decoder, migration.ticket, stream, worker, predecessor=stream.ticket))
        return True
