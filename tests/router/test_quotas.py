from contextlib import suppress

import pytest

from router.caller import AccessError, Caller
from router.keys import Tenant
from router.meter import MAX_NAMED_TENANTS, OTHERS, STALE_S, Meter
from router.stream import Stream


class World:
    """Routers on one clock, with the tenants "a" and "b" under the same quota."""

    def __init__(self, routers=1, **quota):
        self.now_s, self.quota = 1000.0, Tenant(**quota)
        self.meters = [self.start(seat) for seat in range(routers)]

    def start(self, seat, ledgers=()):
        meter = Meter(100, seat, lambda: self.now_s)
        meter.limit({"a": self.quota, "b": self.quota})
        meter.read(ledgers)
        meter.open()
        return meter

    def wait(self, seconds, in_touch=True):
        for _ in range(round(seconds * 2)):
            self.now_s += 0.5
            ledgers = [meter.write() for meter in self.meters]
            for meter in self.meters:
                meter.read(ledgers * 2 if in_touch else [])

    def call(self, seat=0, prompt=1, output=0, tenant="a", resumed=False, stays=False):
        caller, stream = Caller(self.meters[seat], tenant), Stream("id", prompt, 10**6, 0)
        for _ in range(2):  # As the doors do: before tokenizing and after.
            caller.admit(1, resumed)
        caller.open(stream, prompt)
        stream.output.extend([7] * output)
        if not stays:
            caller.close(stream)
        return caller, stream

    def refusal(self, **call):
        with pytest.raises(AccessError) as caught:
            self.call(**call)
        assert caught.value.status == 429
        return caught.value

    def served(self, calls, **call):
        count = 0
        for _ in range(calls):
            with suppress(AccessError):
                self.call(**call)
                count += 1
        return count


def test_a_minutes_requests_pass_at_once_and_then_evenly():
    world = World(requests_per_minute=6)
    assert world.served(10) == 6 and world.served(1, tenant="b") == 1
    assert world.refusal().retry_after_s == 10
    world.wait(10)
    assert world.served(10) == 1
    world.wait(600)
    assert world.served(10) == 6


def test_tokens_past_the_quota_are_owed():
    world = World(tokens_per_minute=600)
    world.call(prompt=1000, output=799)
    assert "600 tokens a minute" in str(refusal := world.refusal()) and refusal.retry_after_s == 120
    world.wait(119)
    world.refusal()
    world.wait(1)
    world.call()


def test_a_running_streams_output_counts_once():
    world = World(tokens_per_minute=600)
    caller, stream = world.call(prompt=5, output=700, stays=True)
    world.wait(1)
    world.refusal()
    stream.output.append(7)
    caller.close(stream)
    assert world.meters[0].totals()["a"][:5] == (1, 5, 701, 1, 0)


def test_calls_that_are_tokenized_together_do_not_all_pass():
    world = World(tokens_per_minute=600)
    (late := Caller(world.meters[0], "a")).admit(1)
    world.call(prompt=1000)
    with pytest.raises(AccessError):
        late.admit(1)


def test_streams_are_limited_over_all_routers_until_one_falls_silent():
    world = World(2, max_streams=3)
    assert world.served(2, stays=True) == 2
    world.wait(0.5)
    assert world.served(3, seat=1, stays=True) == 1
    world.wait(STALE_S + 1, in_touch=False)
    assert world.served(3, seat=1, stays=True) == 2
    with pytest.raises(AccessError, match="n is 4") as caught:
        Caller(world.meters[0], "b").admit(4)
    assert caught.value.status == 400


def test_a_resumed_stream_passes_spent_quotas_but_not_without_end():
    world = World(requests_per_minute=1, tokens_per_minute=1, max_streams=2)
    world.call(prompt=99, stays=True)
    assert world.served(9, prompt=0, resumed=True, stays=True) == 3
    assert world.meters[0].totals()["a"].requests == 1


@pytest.mark.parametrize("routers", [1, 2, 5])
def test_routers_together_give_the_quota_of_one(routers):
    world, served = World(routers, requests_per_minute=120), 0
    for _ in range(600):
        served += sum(world.served(3, seat=seat) for seat in range(routers))
        world.wait(0.5)
    assert served == pytest.approx(120 + 5 * 120, abs=3 * routers)
    assert {meter.totals()["a"].requests for meter in world.meters} == {served}


def test_routers_out_of_touch_serve_on_and_leave_no_debt():
    world = World(2, requests_per_minute=60)
    world.wait(1)
    for _ in range(300):
        assert world.served(1) == world.served(1, seat=1) == 1
        world.wait(1, in_touch=False)
    world.wait(1)
    assert world.served(50) == 50


def test_a_replacement_carries_on_the_totals_and_the_debt():
    world = World(2, tokens_per_minute=600)
    world.call(prompt=1199)
    world.wait(1)
    last = world.meters[0].write()
    world.now_s += 19
    world.meters[0] = world.start(0, [last])
    world.wait(1)
    assert world.refusal().retry_after_s == world.refusal(seat=1).retry_after_s == 39
    assert [meter.totals()["a"].prompt_tokens for meter in world.meters] == [1199, 1199]


def test_a_raised_quota_holds_at_once():
    world = World(tokens_per_minute=10)
    world.call(prompt=1000)
    world.meters[0].limit({"a": Tenant(tokens_per_minute=2000)})
    assert world.served(3, prompt=600) == 2


@pytest.mark.parametrize(("least", "asked", "given"), [(0, 3, 3), (-2, -2, -2), (-2, 0, 0), (5, 0, 5)])
def test_a_priority_within_the_keys_holds(least, asked, given):
    caller = Caller(World(min_priority=least).meters[0], "a")
    assert caller.priority(asked) == given
    with pytest.raises(AccessError, match=f"allows {least} or more"):
        caller.priority(least - 1)


def test_without_keys_any_name_and_priority_go_and_the_accounts_are_bounded():
    (meter := Meter()).open()
    for number in range(MAX_NAMED_TENANTS + 5):
        (caller := Caller(meter)).name_tenant(str(number))
        caller.admit(1)
    assert (caller.tenant, caller.priority(-9)) == (str(number), -9)
    assert len(meter.totals()) == MAX_NAMED_TENANTS + 1 and meter.totals()[OTHERS].requests == 5
