"""What the policies promise when processes fail, with V4-Flash's blocks and an H200's step costs."""

import random

import pytest

from baton.config import HealthConfig, RouterConfig
from deploy.simulator.client import Outcome
from deploy.simulator.scenario import Faults, Incident, Kind, Poison, Pool, Request, Scenario
from deploy.simulator.simulation import simulate
from router.trials import MAX_FAILURES

PREFILL = Pool(1, 12_000)


def run(requests, decode, *incidents, prefill=PREFILL, store_rows=10_000, restart_s=60, **settings):
    faults = Faults(incidents=incidents, restart_s=restart_s)
    return simulate(Scenario(requests, prefill, decode, store_rows, faults=faults, **settings))


def all_finish(result):
    return result.outcomes == {Outcome.FINISHED: len(result.clients)}


def test_losing_a_32_rank_group_at_full_load_fails_no_stream_and_stalls_no_other():
    rng = random.Random(0)
    requests = [Request(0, 1000, rng.randint(150, 450)) for _ in range(700)]
    loss = Incident(1.5, Kind.NODE_LOSS)
    result = run(requests, Pool(128, 130), loss, prefill=Pool(32, 12_000), nodes=4, history=[300] * 200)
    running = [client for client in result.clients if client.first_token_s < 1.5 < client.last_token_s]
    moved = [client for client in running if client.placements > 1]
    assert all_finish(result) and len(running) > 500 and 0.2 < len(moved) / len(running) < 0.3
    assert result.counts["recoveries"] > 0.9 * len(moved)
    assert max(client.worst_gap_s for client in result.clients if client not in moved) < 1
    resumed_s = 1.5 + max(client.worst_gap_s for client in moved)
    overtakers = [client for client in result.clients if 1.9 < client.first_token_s < resumed_s - 0.4]
    assert not overtakers


@pytest.mark.parametrize(("nodes", "recomputed_tokens"), [(2, range(1, 300)), (1, range(8000, 9000))])
def test_a_checkpoint_on_another_node_saves_the_prompt(nodes, recomputed_tokens):
    loss = Incident(4, Kind.NODE_LOSS, lasts_s=1)
    cold = Incident(3, Kind.CRASH, "prefill", lasts_s=0)
    result = run([Request(0, 8000, 600)] * 2, Pool(2, 100), cold, loss, nodes=nodes)
    moved = sum(client.placements - 1 for client in result.clients)
    assert all_finish(result) and result.counts["recomputed tokens"] // moved in recomputed_tokens


@pytest.mark.parametrize("kind", [Kind.FREEZE, Kind.HANG])
@pytest.mark.parametrize("lasts_s", [9, 1000], ids=["wakes late", "is killed"])
def test_a_stopped_decoders_streams_move_within_ten_seconds(kind, lasts_s):
    result = run([Request(0, 4000, 600)] * 8, Pool(2, 400), Incident(3, kind, lasts_s=lasts_s))
    assert all_finish(result) and result.counts["recoveries"] == 4
    assert HealthConfig().suspect_s <= result.worst_gap_s < 10


@pytest.mark.parametrize("kind", [Kind.FREEZE, Kind.HANG])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_only_worker_may_stop_for_two_minutes(kind, role):
    requests = [Request(number / 2, 4000, 200) for number in range(30)]
    result = run(requests, Pool(1, 400), Incident(2.1, kind, role, lasts_s=120))
    assert all_finish(result) and result.duration_s > 120 and not result.counts["recomputed tokens"]


@pytest.mark.parametrize(("lasts_s", "outcome"), [(55, Outcome.FINISHED), (65, Outcome.FAILED)])
def test_streams_wait_out_an_outage_up_to_its_limit(lasts_s, outcome):
    crash = Incident(1, Kind.CRASH, lasts_s=lasts_s)
    result = run([Request(0, 1000, 300)] * 3, Pool(1, 400), crash, health=HealthConfig(outage_s=60))
    assert result.outcomes == {outcome: 3}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("poison", [Poison(), Poison(50), Poison(50, ("decode",))])
def test_a_poisonous_request_fails_alone(workers, poison):
    requests = [Request(0, 1000, 100, poison=poison), *[Request(0, 1000, 100)] * 60]
    result = run(requests, Pool(workers, 400), prefill=PREFILL._replace(workers=workers))
    assert [client.outcome for client in result.clients] == [Outcome.FAILED, *[Outcome.FINISHED] * 60]
    assert result.counts["poisoned workers"] == MAX_FAILURES


def test_a_drain_moves_every_stream_ahead_of_a_long_queue():
    lasting, passing = (
        [Request(0, 12_000, 4500)] * 3,
        [Request(2 + n / 50, 300, 100 + n % 99) for n in range(300)],
    )
    result = run([*lasting, *passing], Pool(3, 200), Incident(4, Kind.DRAIN), history=[150] * 200)
    assert all_finish(result) and not result.counts["recomputed tokens"]
    assert sum(client.placements > 1 for client in result.clients[:3]) == 1
    assert sum(client.first_token_s > 4 + RouterConfig().drain_s for client in result.clients) > 20


def test_a_stream_pauses_only_for_its_tail():
    result = run([Request(0, 32_000, 1500)] * 4, Pool(2, 900), Incident(9, Kind.DRAIN))
    assert all_finish(result) and result.counts["migrations"] == 2 and result.worst_gap_s < 0.05


def test_a_crowded_decoder_sends_streams_to_one_that_has_room():
    requests = [Request(0, 100, 3000), Request(0, 100, 20)] * 4
    result = run(requests, Pool(2, 118), history=[5] * 200)
    assert all_finish(result) and result.counts["migrations"] and result.counts["retractions"] < 5
    assert not result.counts["recomputed tokens"]


def test_another_router_adopts_the_streams_of_a_lost_one():
    result = run([Request(0, 1000, 500)] * 8, Pool(2, 400), Incident(2, Kind.ROUTER_LOSS), routers=2)
    assert all_finish(result) and result.counts["adoptions"] == 4
    assert not result.counts["recomputed tokens"] and result.worst_gap_s < 0.2


@pytest.mark.parametrize("poison", [Poison(), Poison(50, ("decode",))])
def test_a_poisonous_request_spares_another_routers_streams_though_it_knows_nothing_of_the_trial(poison):
    requests = [Request(0, 1000, 100, poison=poison), *[Request(0, 1000, 100)] * 9]
    result = run(requests, Pool(1, 400), routers=2)
    assert [client.outcome for client in result.clients] == [Outcome.FAILED, *[Outcome.FINISHED] * 9]
