"""The table of costs gives back the H200 measurements that it was fitted to."""

import pytest

from deploy.simulator.scenario import Pool, Request, Scenario
from deploy.simulator.simulation import simulate


@pytest.mark.parametrize(
    ("prompt_tokens", "prefill_ms", "hand_off_ms", "step_ms"),
    [(1000, 181, 16, 8.3), (8000, 387, 17, 8.45), (32_000, 1610, 22, 8.55)],
)
def test_one_request_at_a_time(prompt_tokens, prefill_ms, hand_off_ms, step_ms):
    scenario = Scenario([Request(0, prompt_tokens, 24)], Pool(1, 10_712), Pool(1, 2141), store_rows=0)
    [client] = simulate(scenario).clients
    steps_s = client.last_token_s - client.first_token_s - client.worst_gap_s
    simulated_ms = [1000 * seconds for seconds in (client.wait_s, client.worst_gap_s, steps_s / 22)]
    assert simulated_ms == pytest.approx([prefill_ms, hand_off_ms, step_ms], rel=0.03)


def test_an_overload_on_one_device_runs_at_stock_vllms_pace():
    requests = [Request(0, 8000, 2000, 2000)] * 60
    pools = Pool(1, 10_712), Pool(1, 2141)
    scenario = Scenario(requests, *pools, store_rows=8000, one_device=True, checkpoint_tokens=0)
    assert simulate(scenario).tokens_per_s == pytest.approx(1208, rel=0.05)
