"""The dispatcher when workers drain, stop, fail or die, and when another router has."""

import pytest

from baton.config import HealthConfig, RouterConfig
from baton.v1 import worker_pb2 as pb
from router.dispatcher import TICK_S, Dispatcher
from router.migration import RETRY_TICKS
from router.orders import Cancel, Fail, Start
from router.stream import Stage, Stream
from router.trials import MAX_FAILURES, SOUND_TOKENS

GRANTED, REFUSED, FAILED = pb.EVENT_KIND_GRANTED, pb.EVENT_KIND_REFUSED, pb.EVENT_KIND_FAILED
SUSPECT_TICKS, OUTAGE_TICKS = 4, 40


class Rig:
    """Workers whose names begin with p or d. Of the decoders, the first has the most room."""

    def __init__(self, *workers):
        health = HealthConfig(suspect_s=SUSPECT_TICKS * TICK_S, outage_s=OUTAGE_TICKS * TICK_S)
        self.router = Dispatcher(RouterConfig(), health=health)
        self.members = self.router.placement.members
        for worker in workers:
            self.join(worker)

    def join(self, worker):
        role = "prefill" if worker[0] == "p" else "decode"
        info = pb.WorkerInfo(id=worker, role=role, block_tokens=256, max_requests=8, batch_tokens=512)
        self.router.placement.join(info, pb.Load(room_blocks=100 - 10 * len(self.members), stores=["store"]))

    def report(self, worker, **load):
        self.router.placement.report(worker, pb.Load(**load))
        return self.router.decide(0)

    def tell(self, worker, ticket, kind, **fields):
        self.delivered = self.router.event(worker, pb.Event(ticket=ticket, kind=kind, detail="why", **fields))
        return self.router.decide(0)

    def token(self, worker, ticket, token=0):
        return [payload for _, payload in self.router.output(worker, ticket, [token], False, token)]

    def wait(self, ticks, silent=()):
        orders = []
        for _ in range(ticks):
            for worker in self.members.keys() - silent:
                self.router.placement.report(worker, self.members[worker].load)
            self.router.tick()
            orders += self.router.decide(0)
        return orders

    def placed(self, stream):
        self.router.decide(0)
        for _ in range(100):
            if stream.stage is not Stage.RESERVING:
                self.wait(1)
        self.tell(stream.decoder, stream.ticket, GRANTED)
        self.tell(stream.prefiller, stream.ticket, GRANTED)
        return stream

    def prefilling(self, name="s", **fields):
        self.router.submit(stream := Stream(name, 10, 100, 0, **fields))
        return self.placed(stream)

    def decoding(self, name="s", **fields):
        stream = self.prefilling(name, **fields)
        self.token(stream.prefiller, stream.ticket)
        self.token(stream.decoder, stream.ticket)
        return stream

    def adopt(self):
        self.router.adopt(stream := Stream("new", 10, 100, 0, admitted=True), "d1", "old.1")
        return stream, self.router.decide(0)


@pytest.fixture
def rig():
    return Rig("p", "d1", "d2")


def migrating(rig):
    stream = rig.decoding()
    assert rig.report("d1", state=pb.WORKER_STATE_DRAINING) == [Start("d2", "s.2", stream, "d1", "s.1")]
    return stream


def test_the_new_decoders_tokens_wait_until_the_stream_has_left_the_old_one(rig):
    stream = migrating(rig)
    assert rig.token("d2", "s.2", 4) == [] and rig.token("d1", "s.1", 3) == [3]
    assert rig.tell("d1", "s.1", pb.EVENT_KIND_LEFT) == [] and rig.delivered == [(stream, 4)]
    assert rig.token("d1", "s.1", 9) == [] and not rig.members["d1"].streams


def test_a_failed_migration_leaves_the_stream_where_it_is_and_is_tried_again(rig):
    stream = migrating(rig)
    assert rig.tell("d2", "s.2", FAILED) == [Cancel("d2", "s.2")]
    assert rig.token("d1", "s.1", 3) == [3] and not stream.failures
    assert rig.wait(RETRY_TICKS - 1) == [] and rig.wait(1) == [Start("d2", "s.3", stream, "d1", "s.1")]


def test_a_decoder_takes_in_two_streams_at_a_time():
    rig = Rig("p", "d1")
    for name in "abcdef":
        rig.decoding(name)
    rig.join("d2"), rig.join("d3")
    moves = rig.report("d1", state=pb.WORKER_STATE_DRAINING)
    assert sorted(order.worker for order in moves) == ["d2", "d2", "d3", "d3"]
    (following,) = rig.tell("d1", moves[0].predecessor, pb.EVENT_KIND_LEFT)
    assert (following.worker, following.predecessor) == (moves[0].worker, "e.1")


def test_a_crowded_decoder_gives_up_one_stream_at_a_time(rig):
    rig.decoding("a"), rig.decoding("b")
    assert rig.report("d1", retracted=1) == []
    assert [(order.worker, order.predecessor) for order in rig.wait(2)] == [("d2", "a.1")]


def test_a_silent_decoders_stream_is_placed_again_with_its_checkpoint(rig):
    stream, checkpoint = rig.decoding(), pb.Checkpoint(ticket="s.1", position=8)
    rig.tell("d1", "s.1", pb.EVENT_KIND_CHECKPOINTED, checkpoint=checkpoint)
    assert rig.wait(SUSPECT_TICKS, silent={"d1"}) == []
    assert rig.wait(1, silent={"d1"}) == [Cancel("d1", "s.1"), Start("d2", "s.2", stream, "p")]
    assert stream.checkpoint == checkpoint and rig.token("d1", "s.1") == []


def test_a_suspect_keeps_its_streams_until_there_is_another_worker():
    rig = Rig("p", "d1")
    stream = rig.decoding()
    rig.report("d1", state=pb.WORKER_STATE_SUSPECT)
    assert rig.wait(10 * OUTAGE_TICKS) == []
    rig.join("d2")
    assert rig.wait(1)[-1] == Start("d2", "s.2", stream, "p")


def test_a_cache_that_does_not_arrive_is_given_up(rig):
    stream = rig.prefilling()
    rig.token("p", "s.1")
    assert rig.wait(SUSPECT_TICKS) == [] and Cancel("d1", "s.1") in rig.wait(8) and stream.failures == 1


def test_each_outage_is_waited_out_up_to_its_limit():
    rig = Rig("p", "d1")
    stream = rig.decoding()
    rig.router.worker_lost("d1")
    rig.wait(OUTAGE_TICKS - 1)
    rig.join("d2")
    rig.router.worker_lost("d2")
    assert rig.wait(OUTAGE_TICKS - 1) == [] and rig.wait(1) == [Fail(stream, "no decode worker is alive")]


def test_a_stream_fails_after_too_many_placements_but_evictions_do_not_count(rig):
    stream = rig.prefilling()
    for kind in [pb.EVENT_KIND_EVICTED] * 9 + [FAILED] * (MAX_FAILURES - 1):
        rig.tell(stream.decoder, stream.ticket, kind)
        assert rig.placed(stream).stage is Stage.PREFILLING
    reason = f"{MAX_FAILURES} placements failed in a row; the last: {stream.decoder}: why"
    assert rig.tell(stream.decoder, stream.ticket, FAILED)[-1] == Fail(stream, reason)


def test_a_stream_on_trial_waits_for_another_decoder_than_the_one_that_failed_it(rig):
    stream = rig.prefilling(failures=1)
    rig.report("d2", room_blocks=0)
    rig.tell("d1", "s.1", FAILED)
    assert rig.wait(20) == [] and rig.report("d2", room_blocks=9) == [Start("d2", "s.2", stream, "p")]


def test_streams_on_trial_share_no_worker_until_one_has_come_far_enough():
    rig = Rig("p", "d1")
    first = rig.decoding("a", failures=2, sound_at=SOUND_TOKENS)
    rig.router.submit(second := Stream("b", 10, 100, 0, failures=2))
    assert rig.wait(20) == [] and rig.prefilling("c").stage is Stage.PREFILLING
    for _ in range(SOUND_TOKENS):
        rig.token("d1", "a.1")
    assert not first.failures and rig.wait(1) == [Start("d1", "b.1", second, "p")]


def test_an_adopted_streams_tokens_wait_for_the_grant(rig):
    stream, orders = rig.adopt()
    assert orders == [Start("d1", "old.1", stream, adopt=True)] and rig.token("d1", "old.1", 3) == []
    rig.tell("d1", "old.1", GRANTED)
    assert rig.delivered == [(stream, 3)] and rig.token("d1", "old.1", 4) == [4]


def test_after_a_refused_adoption_the_stream_is_recovered_without_tokens_meant_for_an_earlier_call(rig):
    stream, _ = rig.adopt()
    rig.token("d1", "old.1")
    assert rig.tell("d1", "old.1", REFUSED)[-1] == Start("d1", "new.1", stream, "p")
    assert not stream.output and stream.checkpoint == pb.Checkpoint(ticket="old.1", stores=["store"])


def test_a_ticket_is_not_asked_for_again_before_the_answer(rig):
    rig.router.end(rig.adopt()[0])
    stream, orders = rig.adopt()
    assert orders == [Cancel("d1", "old.1", final=True), Start("d1", "new.1", stream, "p")]
