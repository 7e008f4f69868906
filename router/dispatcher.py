"""The life of every stream in a router. No I/O, no clock: events and ticks in, orders out.

1. A stream waits in the queue until a prefill worker can start it and a decoder seems to have room.
   If another is computing its prefix, it waits for that too.
2. The decoder is asked. Its grant admits the stream; a refusal puts it back in its place.
3. The prefill worker computes the tokens and samples one. The decoder reads the snapshot meanwhile.
4. The decoder produces the rest, unless the stream migrates.
5. If a placement fails at any point, the stream is queued again, ahead of new ones, with the tokens
   that its client has and its last checkpoint. The next placement has a new ticket, so nothing from
   the last one gets through.
6. If that happens twice in a row, it goes on trial.

A stream fails for two reasons only: a role has had no worker for `outage_s`, or `MAX_FAILURES`
placements failed in a row.
"""

import math
from collections.abc import Sequence

from baton.config import HealthConfig, RouterConfig
from baton.v1 import worker_pb2 as pb
from router.forecast import Forecast
from router.migration import Migrations
from router.orders import Cancel, Fail, Order, Start
from router.placement import Member, Placement
from router.queue import ASIDE, LANES, FairQueue
from router.reuse import Reuse
from router.stream import Stage, Stream
from router.trials import MAX_FAILURES, Trials

# Time is counted in ticks, so that a router which was itself frozen blames nobody.
TICK_S = 0.25
MAX_RETRY_S = 60
# The time between two starts is averaged over about this many.
PACE_STARTS = 256
_NOBODY = frozenset[str]()


class Dispatcher[Payload]:
    """Report events, then call `decide` and carry out its orders before reporting more."""

    def __init__(
        self, config: RouterConfig, forecast: Forecast | None = None, health: HealthConfig | None = None
    ) -> None:
        health = health or HealthConfig()
        self._forecast = forecast or Forecast()
        self.placement = Placement(self._forecast)
        self.queue = FairQueue(config)
        self.placed: dict[str, Stream] = {}
        self._orders: list[Order] = []
        self.migrations = Migrations(self.placement, self._orders)
        self.reuse = Reuse(self.placement, self._orders)
        self._starts, self._last_start_s, self._pace_s = 0, -math.inf, 0.0
        self._tick = self._outage_ticks = 0
        self._suspect_ticks = math.ceil(health.suspect_s / TICK_S)
        self._max_outage_ticks = health.outage_s / TICK_S
        self._trials = Trials()
        # Those whose decoder owes a first token by their `due_tick`. A dict, for a repeatable order.
        self._moving: dict[Stream, None] = {}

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
        self.reuse.queued(stream)
        self.queue.push(stream, self.placement.is_long(stream))

    def adopt(self, stream: Stream, decoder: str, ticket: str) -> None:
        """Continue a stream that another router had placed: where it is, if its decoder still has it."""
        if not (member := self.placement.members.get(decoder)):
            self.submit(stream)
            return
        stream.checkpoint = pb.Checkpoint(ticket=ticket, stores=member.load.stores)
        if ticket in self.placed or ticket in self.migrations.by_ticket or ticket in member.adopting:
            self.submit(stream)  # Its client has called twice.
            return
        stream.stage, stream.ticket, stream.decoder = Stage.ADOPTING, ticket, decoder
        member.adopting.add(ticket)
        self.placed[ticket] = stream
        self.placement.bind(decoder, stream)
        self._orders.append(Start(decoder, ticket, stream, adopt=True))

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
        if not self.placement.lacks():
            self._outage_ticks = 0
        member = self.placement.leave(worker)
        self.reuse.worker_lost(worker)
        for stream in list(member.streams):
            self._take_off(member, stream, f"{worker} was lost")

    def event(self, worker: str, event: pb.Event) -> list[tuple[Stream, Payload]]:
        """Returns what to deliver now, in order."""
        if event.kind in (pb.EVENT_KIND_KEPT, pb.EVENT_KIND_PASSED):
            self._release(self.reuse.passed(event.ticket, event.position, event.kind == pb.EVENT_KIND_KEPT))
            return []
        if event.kind in (pb.EVENT_KIND_GRANTED, pb.EVENT_KIND_REFUSED):
            self.placement.members[worker].adopting.discard(event.ticket)
        migration = self.migrations.by_ticket.get(event.ticket)
        if (stream := migration.stream if migration else self.placed.get(event.ticket)) is None:
            if event.kind == pb.EVENT_KIND_GRANTED:  # Nobody else would give this room back.
                self._orders.append(Cancel(worker, event.ticket))
        elif event.kind == pb.EVENT_KIND_GRANTED:
            self.placement.acknowledged(worker, stream)
            if stream.stage is Stage.RESERVING:
                stream.admitted = True
                self._prefill(stream)
            elif stream.stage is Stage.ADOPTING and worker == stream.decoder:
                stream.stage = Stage.DECODING
                return self._deliver_early(stream)
        elif event.kind == pb.EVENT_KIND_CHECKPOINTED:
            stream.checkpoint = pb.Checkpoint()  # A copy, which does not keep the whole report alive.
            stream.checkpoint.CopyFrom(event.checkpoint)
        elif migration:
            self.migrations.abort(stream, self._tick)
        elif event.kind == pb.EVENT_KIND_FAILED:
            self._retry(stream, f"{worker}: {event.detail}", moving=True)
        elif event.kind == pb.EVENT_KIND_LEFT and (migration := self.migrations.complete(stream)):
            self.placement.unbind(stream.decoder, stream)
            self.placed[migration.ticket] = self.placed.pop(stream.ticket)
            stream.ticket, stream.decoder, stream.early = migration.ticket, migration.decoder, migration.early
            self._await_step(stream)
            return self._deliver_early(stream)
        else:
            self._requeue(stream)
        return []

    def output(
        self, worker: str, ticket: str, token_ids: Sequence[int], finished: bool, payload: Payload
    ) -> list[tuple[Stream, Payload]]:
        """Returns what to deliver now, in order."""
        if (stream := self.placed.get(ticket)) is None:
            if migration := self.migrations.by_ticket.get(ticket):
                migration.early.append((worker, ticket, token_ids, finished, payload))
            return []
        if worker == stream.decoder:
            if stream.stage is not Stage.DECODING:
                stream.early.append((worker, ticket, token_ids, finished, payload))
                return []
            if not stream.has_stepped:
                self._stepped(stream)
            if stream.failures:
                self._trials.advanced(stream)
        elif stream.stage is not Stage.PREFILLING:
            return []
        else:
            stream.stage = Stage.DECODING
            self._await_step(stream)
            self.reuse.prefilled(stream)
        stream.output.extend(token_ids)
        deliveries = [(stream, payload)]
        if finished:
            self.end(stream)
        elif stream.early:
            deliveries += self._deliver_early(stream)
        return deliveries

    # From the clock.

    def tick(self) -> None:
        """Every `TICK_S`."""
        self._tick += 1
        self._outage_ticks = self._outage_ticks + 1 if self.placement.lacks() else 0
        for member in self.placement.suspects(self._suspect_ticks):
            if self.placement.ready[member.info.role]:  # Otherwise it is their best hope.
                for stream in list(member.streams):
                    # Every sound engine may freeze over the same new kernel. Only a death ends a stream.
                    if stream.failures < MAX_FAILURES - 1 or stream in member.asked:
                        self._take_off(member, stream, f"{member.info.id} made no progress")
        for stream in [stream for stream in self._moving if stream.due_tick <= self._tick]:
            if self.placement.members[stream.decoder].is_suspect:
                self._await_step(stream)
            else:
                self._retry(stream, "its cache did not arrive in time", moving=True)
        for migration in list(self.migrations.by_stream.values()):
            if self._tick - migration.started_tick > self._suspect_ticks:
                self.migrations.abort(migration.stream, self._tick)
        # Rests stand still in an outage, or all would end as it does.
        if not 0 < self._outage_ticks < self._max_outage_ticks:
            for stream in self._trials.tick():
                self.submit(stream)
        self.migrations.spread(self._tick)
        self._release(self.reuse.tick())

    def decide(self, now_s: float) -> list[Order]:
        # A stream that must leave its decoder comes before all that wait.
        spared = self.migrations.drain(self._tick) if self.placement.draining else 0
        if self.queue:
            self._dispatch(now_s, spared)
        orders = self._orders.copy()
        self._orders.clear()
        return orders

    # Placing.

    def _dispatch(self, now_s: float, spared: int) -> None:
        lanes, lacking = list(LANES), self.placement.lacks()
        while first := self.queue.first(lanes):
            stream, long = first
            if lacking and self._outage_ticks >= self._max_outage_ticks:
                self._fail(stream, f"no {lacking} worker is alive")
                continue
            shunned = taken = self._trials.taken() if stream.on_trial else _NOBODY
            if stream.shuns and self.placement.has_peer(stream.shuns):
                shunned = taken | {stream.shuns}
            prefiller, decoder = self.placement.prefiller(long, shunned), None
            if prefiller:
                decoder = self.placement.decoder(stream, spared, shunned) if stream.needs_decoder else ""
            if prefiller and decoder is not None:
                self.reuse.look(stream)
                if self.reuse.follow(stream):
                    self.queue.remove(stream)
                    self.queue.push(stream, ASIDE)
                else:
                    self._place(stream, self.placement.nearer(prefiller, stream, shunned), decoder, now_s)
            elif stream.shuns and not stream.on_trial:  # One failure is no reason to wait.
                stream.shuns = ""
            elif taken:
                self._rest(stream, 1)
            else:
                lanes.remove(long)
                # Let the roomiest decoder drain for it, or smaller streams could pass it for ever.
                spared += 1 + len(shunned) if prefiller else 0

    def _place(self, stream: Stream, prefiller: str, decoder: str, now_s: float) -> None:
        is_new = not stream.epoch and not stream.admitted
        self.queue.remove(stream, charge=is_new)
        if is_new:
            self._pace_s, self._last_start_s = self._pace_with(stream, now_s), now_s
            self._starts += 1
        stream.ticket, stream.prefiller, stream.decoder = stream.next_ticket(), prefiller, decoder
        self.placed[stream.ticket] = stream
        self._trials.placed(stream)
        self.reuse.placed(stream)
        self.placement.bind(prefiller, stream)
        if decoder:
            self.placement.bind(decoder, stream)
            stream.stage = Stage.RESERVING
            self._orders.append(Start(decoder, stream.ticket, stream, source=prefiller))
        else:
            self._prefill(stream)

    def _prefill(self, stream: Stream) -> None:
        stream.stage = Stage.PREFILLING
        self._orders.append(
            Start(stream.prefiller, stream.ticket, stream, prefixes=self.reuse.prefixes(stream))
        )

    def _release(self, followers: list[Stream]) -> None:
        for stream in followers:
            self.queue.remove(stream)
            self.submit(stream)

    def _await_step(self, stream: Stream) -> None:
        """Its decoder has all it needs. A hung engine is suspect first, so running out blames the move."""
        stream.has_stepped = False
        stream.due_tick = self._tick + ((self._suspect_ticks + 6) << stream.failures)
        self._moving[stream] = None

    def _stepped(self, stream: Stream) -> None:
        stream.has_stepped, stream.due_tick = True, 0
        self._moving.pop(stream, None)
        if stream.prefiller:  # It has let go by itself.
            self.placement.unbind(stream.prefiller, stream)
            stream.prefiller = ""

    def _deliver_early(self, stream: Stream) -> list[tuple[Stream, Payload]]:
        early, stream.early = stream.early, []
        return [delivery for output in early for delivery in self.output(*output)]

    def _pace_with(self, stream: Stream, now_s: float) -> float:
        """The mean time between starts, if this stream started now. Time with an empty queue is left out."""
        waited_s = now_s - max(self._last_start_s, stream.arrival_s)
        return self._pace_s + (waited_s - self._pace_s) / min(self._starts + 1, PACE_STARTS)

    # Taking back.

    def _take_off(self, member: Member, stream: Stream, reason: str) -> None:
        worker = member.info.id
        if worker not in (stream.prefiller, stream.decoder):
            self.migrations.abort(stream, self._tick)
        elif worker == stream.prefiller and stream.stage is Stage.DECODING:
            # The decoder has the snapshot, or will say that it has not, or will run out of time.
            self.placement.unbind(worker, stream)
            self._orders.append(Cancel(worker, stream.ticket))
            stream.prefiller = ""
        elif stream in member.asked:  # It never got there.
            self._requeue(stream)
        else:
            self._retry(stream, reason)

    def _withdraw(self, stream: Stream, stage: Stage) -> None:
        if stream.stage is Stage.QUEUED:
            self.queue.remove(stream)
        elif self.placed.get(stream.ticket) is stream:
            del self.placed[stream.ticket]
            self.migrations.abort(stream, self._tick)
            self._moving.pop(stream, None)
            for worker in filter(None, (stream.prefiller, stream.decoder)):
                self.placement.unbind(worker, stream)
                self._orders.append(Cancel(worker, stream.ticket, final=stage is Stage.ENDED))
        self._trials.withdrawn(stream)
        self._release(self.reuse.withdrawn(stream))
        stream.stage, stream.prefiller, stream.decoder, stream.early = stage, "", "", []
        stream.has_stepped = False

    def _retry(self, stream: Stream, reason: str, moving: bool = False) -> None:
        rest_ticks = self._trials.failed(stream, moving)
        if stream.failures >= MAX_FAILURES:
            self._fail(stream, f"{MAX_FAILURES} placements failed in a row; the last: {reason}")
        elif rest_ticks:
            self._rest(stream, rest_ticks)
        else:
            self._requeue(stream)

    def _requeue(self, stream: Stream) -> None:
        self._withdraw(stream, Stage.QUEUED)
        self.submit(stream)

    def _rest(self, stream: Stream, ticks: int) -> None:
        self._withdraw(stream, Stage.RESTING)
        self._trials.rest(stream, ticks)

    def _fail(self, stream: Stream, reason: str) -> None:
        self._withdraw(stream, Stage.ENDED)
        self._orders.append(Fail(stream, reason))
