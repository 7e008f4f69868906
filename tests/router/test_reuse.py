import hashlib

import pytest

from baton.config import RouterConfig
from baton.v1 import worker_pb2 as pb
from router.dispatcher import Dispatcher
from router.index import PrefixIndex
from router.orders import Keep, Start
from router.stream import Stream


def names(text):
    """A block for each letter."""
    return [hashlib.sha1(text[: count + 1].encode()).digest() for count in range(len(text))]


@pytest.fixture
def router():
    router = Dispatcher(RouterConfig(max_queued_requests=4))
    for name in ("p0", "p1", "d0", "d1"):
        role = {"p": "prefill", "d": "decode"}[name[0]]
        info = pb.WorkerInfo(id=name, role=role, block_tokens=256, max_requests=8, batch_tokens=8192)
        router.placement.join(info, pb.Load(room_blocks=100, stores=[f"store of {name}"]))
    return router


def send(router, text):
    """Returns the stream and the orders, with every decoder's grant given."""
    router.submit(stream := Stream(text, 256 * len(text) + 1, 10_000, 0, names=names(text)))
    return stream, settle(router)


def settle(router):
    orders = router.decide(0)
    for order in orders:
        if isinstance(order, Start) and order.source:
            tell(router, order.stream, pb.EVENT_KIND_GRANTED, order.worker)
    return orders + router.decide(0)


def tell(router, stream, kind, worker="", blocks=0):
    router.event(worker or stream.prefiller, pb.Event(ticket=stream.ticket, kind=kind, position=256 * blocks))


def test_a_prompt_waits_for_the_one_that_computes_its_prefix(router):
    leader, _ = send(router, "abcdx")
    follower, orders = send(router, "abcdy")
    assert orders == [Keep("p0", leader.ticket, 1024)] and send(router, "abcdz")[1] == []
    assert send(router, "other")[0].prefiller == "p1"
    tell(router, leader, pb.EVENT_KIND_KEPT, blocks=5)
    assert settle(router) == []
    tell(router, leader, pb.EVENT_KIND_KEPT, blocks=4)
    settle(router)
    assert (follower.prefiller, follower.decoder, follower.prefill_tokens) == ("p0", leader.decoder, 257)


@pytest.mark.parametrize("how", ["passed", "cancelled", "lost", "silent"])
def test_if_that_comes_to_nothing_the_first_follower_leads(router, how):
    leader, first, second = (send(router, f"abcd{last}")[0] for last in "xyz")
    if how == "passed":
        tell(router, leader, pb.EVENT_KIND_PASSED, blocks=4)
    elif how == "cancelled":
        router.end(leader)
    elif how == "lost":
        router.worker_lost("p0")
        router.end(leader)
    else:
        router.output("p0", leader.ticket, [1], False, None)
        for _ in range(2):
            router.tick()
    settle(router)
    assert first.keep == (1024,) and first.prefiller and not second.prefiller


def test_those_that_wait_count_towards_the_queues_limit(router):
    for last in "vwxyz":
        send(router, f"abcd{last}")
    assert len(router.queue) == 4 and router.retry_after_s("", 1, 0)


def test_a_prompt_goes_to_the_node_of_its_prefix_unless_that_is_busy(router):
    router.reuse.index.update("store of p1", names("abcd")[-1:])
    assert send(router, "abcdx")[0].prefiller == "p1"
    router.placement.report("p1", pb.Load(backlog_tokens=9000, stores=["store of p1"]))
    stream, orders = send(router, "abcdy")
    assert stream.prefiller == "p0"
    assert orders[-1].prefixes == (pb.Prefix(place="store of p1", position=1024, cost_tokens=160),)


def test_a_store_is_preferred_to_a_busy_workers_slightly_longer_prefix(router):
    router.reuse.index.update("p1", names("abcde")[-1:])
    router.reuse.index.update("store of d0", names("abcd")[-1:])
    router.placement.report("p1", pb.Load(backlog_tokens=9000))
    assert [prefix.place for prefix in send(router, "abcdex")[1][-1].prefixes] == ["store of d0", "p1"]


def test_a_lost_worker_is_forgotten(router):
    router.reuse.index.update("p1", names("abcd"))
    router.worker_lost("p1")
    assert send(router, "abcdx")[0].cached_tokens == len(router.reuse.index) == 0


def test_the_index_forgets_the_oldest_past_its_bound():
    index, body = PrefixIndex(max_prefixes=3), names("abcde")
    index.update("one", body[:2])
    index.update("other", body[1:4], dropped=body[4:])
    assert list(index.find(body)) == [(4, ["other"]), (3, ["other"]), (2, ["other"])] and len(index) == 3
