import pytest

from baton.config import RouterConfig
from baton.v1 import worker_pb2 as pb
from router.dispatcher import MAX_RETRY_S, Dispatcher
from router.orders import Cancel, Start
from router.stream import Stream


@pytest.fixture
def router():
    router = Dispatcher(RouterConfig(max_queued_requests=8))
    for name, role in (("p", "prefill"), ("d", "decode")):
        info = pb.WorkerInfo(id=name, role=role, block_tokens=256, max_requests=1, batch_tokens=512)
        router.placement.join(info, pb.Load(room_blocks=100))
    return router


def submit(router, name="s", max_tokens=100, now_s=0, **fields):
    router.submit(stream := Stream(name, 10, max_tokens, now_s, **fields))
    return stream


def tell(router, worker, ticket, kind):
    router.event(worker, pb.Event(ticket=ticket, kind=kind, detail="why"))
    return router.decide(0)


def prefilling(router):
    stream = submit(router)
    assert router.decide(0) == [Start("d", "s.1", stream, source="p")]
    assert tell(router, "d", "s.1", pb.EVENT_KIND_GRANTED) == [Start("p", "s.1", stream)]
    return stream


def test_a_decoders_tokens_wait_for_the_first_one(router):
    stream = prefilling(router)
    assert router.output("d", "s.1", [2], False, "second") == []
    assert router.output("d", "s.1", [3], True, "last") == []
    assert [text for _, text in router.output("p", "s.1", [1], False, "first")] == ["first", "second", "last"]
    assert list(stream.output) == [1, 2, 3] and not router.placed


def test_one_token_needs_no_decoder(router):
    stream = submit(router, max_tokens=11)
    assert router.decide(0) == [Start("p", "s.1", stream)]


def test_a_grant_for_a_ticket_that_has_ended_is_given_back(router):
    assert tell(router, "d", "old.1", pb.EVENT_KIND_GRANTED) == [Cancel("d", "old.1")]


def test_losing_the_prefill_worker_after_its_token_leaves_the_stream_alone(router):
    stream = prefilling(router)
    router.output("p", "s.1", [1], False, None)
    router.worker_lost("p")
    assert router.decide(0) == [Cancel("p", "s.1")]
    assert router.output("d", "s.1", [2], False, None) == [(stream, None)]


def test_a_refusal_does_not_charge_the_tenant_again(router):
    refused = submit(router, "a1", tenant="a")
    router.decide(0)
    for _ in range(5):
        tell(router, "d", refused.ticket, pb.EVENT_KIND_REFUSED)
    waiting = [submit(router, name, tenant=name[0]) for name in ("a2", "b1", "b2", "b3")]
    router.end(refused)
    order = []
    for _ in waiting:
        order.append((stream := router.decide(0)[-1].stream).id)
        router.end(stream)
    assert order == ["b1", "a2", "b2", "b3"]


def test_the_time_to_retry_ignores_idle_hours_and_grows_while_nothing_starts(router):
    prefilling(router)
    for number in range(8):
        assert router.retry_after_s("", 1, 9000) is None
        submit(router, str(number), now_s=9000)
    assert [router.retry_after_s("", 1, 9000 + later_s) for later_s in (0, 10, 999)] == [1, 10, MAX_RETRY_S]
