import itertools

from hypothesis import given
from hypothesis import strategies as st

from baton.config import RouterConfig
from router.queue import HANDICAP_TOKENS_PER_S, LANES, MAX_IDLE_TENANTS, FairQueue
from router.stream import Stream

NUMBERS = itertools.count()


def push(queue, tokens=100, arrival_s=0, long=False, **fields):
    queue.push(stream := Stream(f"{next(NUMBERS):09}", tokens, 1 << 30, arrival_s, **fields), long)
    return stream


def start(queue, count):
    started = []
    for _ in range(count):
        started.append(queue.first(list(LANES))[0])
        queue.remove(started[-1], charge=True)
    return started


def test_admitted_streams_go_first_and_then_priority():
    queue = FairQueue(RouterConfig())
    plain, urgent, admitted = push(queue), push(queue, priority=-1), push(queue, priority=9, admitted=True)
    assert start(queue, 3) == [admitted, urgent, plain]


def test_a_long_prompt_is_overtaken_only_for_its_handicap():
    queue = FairQueue(RouterConfig())
    long = push(queue, 10 * HANDICAP_TOKENS_PER_S, long=True)
    soon, late = push(queue, arrival_s=9), push(queue, arrival_s=11)
    assert start(queue, 3) == [soon, long, late]


def test_a_tenant_that_priority_held_back_does_not_then_shut_out_newcomers():
    queue = FairQueue(RouterConfig())
    for _ in range(100):
        push(queue, tenant="held", priority=1), push(queue, tenant="urgent")
    start(queue, 100)
    newcomer = push(queue, tenant="new", priority=1)
    assert newcomer in start(queue, 3)


def test_a_pause_does_not_clear_a_debt():
    queue = FairQueue(RouterConfig())
    queue.charge("debtor", 250)
    for tenant in ("debtor", *["other"] * 4):
        push(queue, tenant=tenant)
    assert [stream.tenant for stream in start(queue, 4)] == ["other", "other", "other", "debtor"]


def test_a_queue_full_of_one_tenants_tokens_has_room_for_others_only():
    queue = FairQueue(RouterConfig(max_queued_tokens=1000))
    push(queue, 1001, tenant="huge")
    for _ in range(5):
        push(queue, 10, tenant="small")
    assert queue.has_room("small", 1) and not queue.has_room("huge", 1)


@given(st.lists(st.integers(0, 30), max_size=60))
def test_no_mix_of_tenants_passes_twice_the_limit(tenants):
    queue = FairQueue(RouterConfig(max_queued_requests=5))
    for tenant in map(str, tenants):
        if queue.has_room(tenant, 1):
            push(queue, tenant=tenant)
    assert min(5, len(tenants)) <= len(queue) <= 10
    start(queue, len(queue))
    assert queue.tokens == 0 and queue.first(list(LANES)) is None


def test_it_remembers_a_bounded_number_of_tenants():
    queue = FairQueue(RouterConfig())
    for number in range(MAX_IDLE_TENANTS + 10):
        queue.charge(str(number), 1)
    assert len(queue._idle) == MAX_IDLE_TENANTS
