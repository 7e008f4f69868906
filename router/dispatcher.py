"""The life of every stream in a router. No I/O, no clock: events in, orders out.

1. A stream waits in the queue until a prefill worker can start it and a decoder seems to have room.
2. The decoder is asked. Its grant admits the stream; a refusal puts it back in its place.
3. The prefill worker computes the tokens and samples one. The decoder reads the snapshot meanwhile.
4. The decoder produces the rest.
5. If a placement fails at any point, the stream is queued again, ahead of new ones, with the tokens
   that its client has. The next placement has a new ticket, so nothing from the last one gets through.

A stream fails for two reasons only: a role has no worker left, or `MAX_FAILURES` placements failed in a row.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from baton.config import RouterConfig
from baton.v1 import worker_pb2 as pb
from router.forecast import Forecast
from router.placement import Placement
from router.queue import LANES, FairQueue
from router.stream import Stage, Stream

Payload = TypeVar("Payload")

MAX_FAILURES = 5
MAX_RETRY_S = 60
# The time between two starts is averaged over about this many.
PACE_STARTS = 256


class Start(NamedTuple):
    worker: str
    ticket: str
    stream: Stream
    # For a decoder: the prefill worker to read from.
    source: str = ""


class Cancel(NamedTuple):
    worker: str
    ticket: str


class Fail(NamedTuple):
    stream: Stream
    reason: str


Order = Start | Cancel | Fail


class Dispatcher(Generic[Payload]):
    """Report events, then call `decide` and carry out its orders before reporting more."""

    def __init__(self, config: RouterConfig, forecast: Forecast | None = None) -> None:
        self._forecast = forecast or Forecast()
        self.placement = Placement(self._forecast)
        self.queue = FairQueue(config)
        self.placed: dict[str, Stream] = {}
        self._orders: list[Order] = []
        self._starts, self._last_start_s, self._pace_s = 0, -math.inf, 0.0

    # From clients.

    def retry_after_s(self, tenant: str, count: int, now_s: float) -> int | None:
        """None if `count` new streams may join the queue, or else when to try again."""
        if self.queue.has_room(tenant, count):
            return None
        first = self.queue.first(list(LANES))
        pace_s = self._pace_with(first[0], now_s) if first else 0
        # By then a quarter of the queue should have started.
        return math.ceil(min(MAX_RETRY_S, max(1, pace_s * len(self.queue) / 4)))

    def submit(self, stream: Stream) -> None:
        stream.stage = Stage.QUEUED
        self.queue.push(stream, self.placement.is_long(stream))

    def end(self, stream: Stream) -> None:
        """The stream has finished, or its client has gone."""
        self._withdraw(stream, Stage.ENDED)
        if stream.output:
            self._forecast.observe(len(stream.output))
            self.queue.charge(stream.tenant, len(stream.output))

    def suspend(self, stream: Stream) -> None:
        """Its client is not reading. `submit` it again when it does."""
        self._withdraw(stream, Stage.SUSPENDED)

    # From workers.

    def worker_lost(self, worker: str) -> None:
        for stream in self.placement.leave(worker):
            if worker == stream.prefiller and stream.stage is Stage.DECODING:
                stream.prefiller = ""  # The decoder has the snapshot, or will say that it has not.
            else:
                self._retry(stream, f"{worker} was lost")

    def event(self, worker: str, event: pb.Event) -> None:
        if (stream := self.placed.get(event.ticket)) is None:
            if event.kind == pb.EVENT_KIND_GRANTED:  # Nobody else would give this room back.
                self._orders.append(Cancel(worker, event.ticket))
            return
        if event.kind == pb.EVENT_KIND_GRANTED:
            self.placement.acknowledged(worker, stream)
            if stream.stage is Stage.RESERVING:
                stream.admitted = True
                self._prefill(stream)
        elif event.kind == pb.EVENT_KIND_FAILED:
            self._retry(stream, f"{worker}: {event.detail}")
        else:
            self._withdraw(stream, Stage.QUEUED)
            self.submit(stream)

    def output(
        self, worker: str, ticket: str, token_ids: Sequence[int], finished: bool, payload: Payload
    ) -> list[tuple[Stream, Payload]]:
        """Returns what to deliver now, in order."""
        if (stream := self.placed.get(ticket)) is None:
            return []
        if worker == stream.decoder:
            if stream.stage is not Stage.DECODING:
                stream.early.append((worker, ticket, token_ids, finished, payload))
                return []
            stream.failures = 0
            if stream.prefiller:  # It has let go by itself.
                self.placement.unbind(stream.prefiller, stream)
                stream.prefiller = ""
        elif stream.stage is not Stage.PREFILLING:
            return []
        stream.stage = Stage.DECODING
        stream.output.extend(token_ids)
        deliveries = [(stream, payload)]
        if finished:
            self.end(stream)
        elif stream.early:
            early, stream.early = stream.early, []
            deliveries += [delivery for output in early for delivery in self.output(*output)]
        return deliveries

    def decide(self, now_s: float) -> list[Order]:
        if self.queue:
            self._dispatch(now_s)
        orders, self._orders = self._orders, []
        return orders

    def _dispatch(self, now_s: float) -> None:
        lanes, spared, lacking = list(LANES), 0, self.placement.lacks()
        while first := self.queue.first(lanes):
            stream, long = first
            if lacking:
                self._fail(stream, f"no {lacking} worker is alive")
            elif not (prefiller := self.placement.prefiller(long)):
                lanes.remove(long)
            elif not stream.needs_decoder:
                self._place(stream, prefiller, "", now_s)
            elif decoder := self.placement.decoder(stream, spared):
                self._place(stream, prefiller, decoder, now_s)
            else:
                # Let the roomiest decoder drain for it, or smaller streams could pass it for ever.
                lanes.remove(long)
                spared += 1

    def _place(self, stream: Stream, prefiller: str, decoder: str, now_s: float) -> None:
        self.queue.remove(stream, charge=not stream.epoch)
        if not stream.epoch:
            self._pace_s, self._last_start_s = self._pace_with(stream, now_s), now_s
            self._starts += 1
        stream.epoch += 1
        stream.ticket, stream.prefiller, stream.decoder = f"{stream.id}.{stream.epoch}", prefiller, decoder
        self.placed[stream.ticket] = stream
        self.placement.bind(prefiller, stream)
        if decoder:
            self.placement.bind(decoder, stream)
            stream.stage = Stage.RESERVING
            self._orders.append(Start(decoder, stream.ticket, stream, source=prefiller))
        else:
            self._prefill(stream)

    def _prefill(self, stream: Stream) -> None:
        stream.stage = Stage.PREFILLING
        self._orders.append(Start(stream.prefiller, stream.ticket, stream))

    def _withdraw(self, stream: Stream, stage: Stage) -> None:
        if stream.stage is Stage.QUEUED:
            self.queue.remove(stream)
        elif self.placed.pop(stream.ticket, None):
            for worker in filter(None, (stream.prefiller, stream.decoder)):
                self.placement.unbind(worker, stream)
                self._orders.append(Cancel(worker, stream.ticket))
        stream.stage, stream.prefiller, stream.decoder, stream.early = stage, "", "", []

    def _retry(self, stream: Stream, reason: str) -> None:
        stream.failures += 1
        if stream.failures >= MAX_FAILURES:
            self._fail(stream, f"{MAX_FAILURES} placements failed in a row; the last: {reason}")
        else:
            self._withdraw(stream, Stage.QUEUED)
            self.submit(stream)

    def _fail(self, stream: Stream, reason: str) -> None:
        self._withdraw(stream, Stage.ENDED)
        self._orders.append(Fail(stream, reason))

    def _pace_with(self, stream: Stream, now_s: float) -> float:
        """The mean time between starts, if this stream started now. Time with an empty queue is left out."""
        waited_s = now_s - max(self._last_start_s, stream.arrival_s)
        return self._pace_s + (waited_s - self._pace_s) / min(self._starts + 1, PACE_STARTS)
