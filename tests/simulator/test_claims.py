"""What the policies promise under overload, with V4-Flash's blocks and an H200's step costs."""

import random
from collections import Counter

import pytest

from baton.config import RouterConfig
from deploy.simulator.client import Outcome
from deploy.simulator.costs import V4_FLASH
from deploy.simulator.scenario import Faults, Pool, Request, Scenario
from deploy.simulator.simulation import simulate
from router.forecast import Forecast

FOOTPRINT = V4_FLASH.footprint(2)
MILLION = 1_000_000
# The prefill pool holds a million tokens beside the windows of two steps.
PREFILL = Pool(1, 12_000)


class NoForecast(Forecast):
    def growth_blocks(self, streams, footprint):
        return 0


def run(requests, decode, prefill=PREFILL, store_rows=10_000, **settings):
    return simulate(Scenario(requests, prefill, decode, store_rows, **settings))


def all_finish(result):
    return result.outcomes == {Outcome.FINISHED: len(result.clients)}


def served_until(result, time_s):
    return Counter(c.request.tenant for c in result.clients if c.tokens and c.first_token_s < time_s)


def test_the_forecast_cuts_retractions_and_keeps_the_pool_busy():
    rng = random.Random(0)
    lengths = [rng.randint(2000, 6000) for _ in range(240)]
    requests = [Request(0, 100, length) for length in lengths[:40]]
    on, off = (run(requests, Pool(1, 400), history=lengths[40:], forecast=f) for f in (Forecast, NoForecast))
    assert all_finish(on) and all_finish(off)
    assert on.counts["retractions"] < off.counts["retractions"] / 4
    assert on.tokens_per_s > 0.85 * off.tokens_per_s and on.pool_use > 0.75


def test_a_high_max_tokens_does_not_keep_streams_out():
    high, exact = (run([Request(0, 4000, 300, limit)] * 60, Pool(1, 900)) for limit in (100_000, 300))
    assert high.tokens_per_s > 0.95 * exact.tokens_per_s


def test_rotation_bounds_stalls_when_the_forecast_is_wrong():
    result = run([Request(0, 100, 4000)] * 10, Pool(1, 290), history=[5] * 200, max_stall_s=0.4)
    assert all_finish(result) and result.counts["retractions"] > 100
    assert result.worst_gap_s <= 0.4 and not result.counts["recomputed tokens"]


def test_a_stream_does_not_stall_for_room_that_a_long_prefill_has_reserved():
    requests = [Request(0, 100, 3000), Request(1, MILLION, 2)]
    result = run(requests, Pool(1, FOOTPRINT.blocks(MILLION) + 30), history=[5] * 200, forecast=NoForecast)
    assert all_finish(result) and result.counts["revocations"] == 1
    assert result.worst_gap_s <= 1


@pytest.mark.parametrize("store_rows", [0, 40])
def test_all_finish_when_the_store_is_full_too(store_rows):
    result = run([Request(0, 100, 3000)] * 10, Pool(1, 290), store_rows=store_rows, forecast=NoForecast)
    assert all_finish(result) and result.counts["evictions"]


def test_a_full_queue_refuses_only_new_requests_and_knows_when_to_come_back():
    requests = [Request(number / 10, 4000, 300) for number in range(400)]
    config = RouterConfig(max_queued_requests=40)
    result = run(requests, Pool(1, 450), router=config, faults=Faults(failed_moves=0.05))
    refused = [client for client in result.clients if client.outcome is Outcome.REFUSED]
    assert set(result.outcomes) == {Outcome.FINISHED, Outcome.REFUSED} and result.longest_queue <= 42
    assert not any(client.tokens for client in refused)
    quarter_s = 10 * result.duration_s / result.outcomes[Outcome.FINISHED]
    assert all(quarter_s / 2 <= client.retry_after_s <= 2 * quarter_s for client in refused)


def test_a_request_that_gives_up_in_the_queue_costs_no_step():
    blocker, last = Request(0, 4000, 500), Request(0.2, 4000, 10)
    alone = run([blocker, last], Pool(1, 50))
    crowded = run([blocker, *[Request(0.1, 4000, 500, patience_s=1)] * 5, last], Pool(1, 50))
    assert crowded.counts["cancels while queued"] == 5 and crowded.duration_s == alone.duration_s


def test_a_client_that_stops_reading_gives_up_its_blocks_and_loses_no_token():
    requests = [Request(0, 1000, 3000, pause=(10, 100)), Request(1, 1000, 10)]
    result = run(requests, Pool(1, 50), router=RouterConfig(slow_reader_s=2))
    assert all_finish(result) and result.clients[1].wait_s < 2


@pytest.mark.parametrize("workers", [1, 2])
def test_short_prompts_pass_a_million_token_one_which_is_not_starved(workers):
    shorts = [Request(number / 2, 1000, 20) for number in range(500)]
    alone = run([Request(0, MILLION, 20)], Pool(1, 4500)).wait_s(100)
    result = run([Request(5, MILLION, 20), *shorts], Pool(workers, 4500), PREFILL._replace(workers=workers))
    long, *others = result.clients
    assert all_finish(result) and long.wait_s < 1.25 * alone
    assert max(client.wait_s for client in others) < alone / 25


@pytest.mark.parametrize("workers", [1, 2])
def test_a_flood_of_short_prompts_does_not_keep_a_million_tokens_out_of_the_pool(workers):
    flood = [Request(number / 2, 30_000, 20) for number in range(600)]
    result = run([Request(5, MILLION, 20), *flood], Pool(workers, 4100), PREFILL._replace(workers=workers))
    assert result.clients[0].outcome is Outcome.FINISHED
    assert sum(client.first_token_s > result.clients[0].first_token_s for client in result.clients) > 300


def test_prefill_steps_stay_full_under_load():
    result = run([Request(0, 1000, 2)] * 400, Pool(1, 2000))
    assert result.duration_s < 1.05 * 400 * 1000 * Scenario.costs.prefill.token_s


def test_priority_goes_first():
    requests = [Request(0, 1000, 50)] * 40 + [Request(0.5, 1000, 50, priority=-1)] * 4
    order = sorted(run(requests, Pool(1, 130)).clients, key=lambda client: client.first_token_s)
    assert [client.request.priority for client in order[:8]] == [0] * 4 + [-1] * 4


def test_tenants_share_by_weight():
    requests = [Request(0, 1000, 50, tenant=tenant) for tenant in "ab" for _ in range(200)]
    result = run(requests, Pool(1, 130), router=RouterConfig(tenant_weights={"b": 3}))
    served = served_until(result, result.duration_s / 2)
    assert served["b"] / served["a"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("flood_prompt_tokens", [500, 20_000])
def test_a_tenant_that_floods_the_queue_neither_delays_another_nor_locks_it_out(flood_prompt_tokens):
    flood = [Request(number / 50, flood_prompt_tokens, 50, tenant="flood") for number in range(1500)]
    modest = [Request(2 + number, 1000, 50, tenant="modest") for number in range(25)]
    config = RouterConfig(max_queued_requests=50, max_queued_tokens=200_000)
    result = run(modest + flood, Pool(1, 300), router=config)
    assert result.outcomes[Outcome.REFUSED] > 500
    assert all(client.outcome is Outcome.FINISHED and client.wait_s < 3 for client in result.clients[:25])


def test_two_routers_race_for_room_and_never_overbook():
    result = run([Request(0, 2000, 100)] * 100, Pool(2, 200), routers=2, faults=Faults(delay_s=0.05))
    assert all_finish(result) and result.counts["refused grants"]
    assert not result.counts["shortages"] and not result.counts["retractions"]


@pytest.mark.parametrize("spare_blocks", [-1, 0, 1, 2])
def test_two_prompts_that_fill_the_pool_exactly(spare_blocks):
    result = run([Request(0, 2048, 300)] * 2, Pool(1, 2 * FOOTPRINT.blocks(2048) + spare_blocks))
    assert all_finish(result) and not result.counts["recomputed tokens"]


def test_a_prompt_that_fits_the_prefill_pool_only_chunk_by_chunk():
    prefill = Pool(1, 7000)
    assert sum(60_000 // group.block_tokens for group in V4_FLASH.groups) > prefill.blocks
    assert all_finish(
        run([Request(0, 60_000, 5), Request(0, 60_000, 5), Request(0, 9, 5)], Pool(1, 900), prefill)
    )


def test_a_prompt_that_can_never_fit_is_refused_and_the_longest_that_can_is_served():
    longest = (100 - FOOTPRINT.window_blocks) * FOOTPRINT.block_tokens
    result = run([Request(0, longest, 5), Request(0, 100, 50), Request(0, longest - 2, 5)], Pool(1, 100))
    assert [client.outcome for client in result.clients] == [Outcome.TOO_LONG, *[Outcome.FINISHED] * 2]


def test_a_pool_held_near_full_makes_no_storm_of_retractions():
    rng = random.Random(0)
    result = run(
        [Request(0, rng.randint(200, 2000), rng.randint(200, 1100)) for _ in range(300)], Pool(1, 600)
    )
    assert all_finish(result) and result.pool_use > 0.8 and result.counts["retractions"] <= 3
