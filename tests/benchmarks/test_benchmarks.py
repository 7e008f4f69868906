import dataclasses
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

from measures import Spread, Trace, estimate_lost_tokens, latency_figures, load_figures, percentile
from profiles import CPU, GPU, PROFILES, Profile
from replay import requests_like
from system_baton import cluster_config
from system_stock import engine_arguments
from workloads import Request, Workloads

from baton.config import Config
from deploy.simulator import scenario


def trace(tokens_s: list[float], *, prompt: int = 1, wanted: int | None = None) -> Trace:
    output_tokens = wanted or len(tokens_s)
    return Trace(Request([7] * prompt, output_tokens, output_tokens), sent_s=0, tokens_s=tokens_s)


def test_percentiles_are_measured_values() -> None:
    values = list(range(60, 0, -1))
    assert [percentile(values, percent) for percent in (0, 50, 90, 100)] == [1, 30, 54, 60]
    assert percentile([], 50) is None


def test_the_hand_off_ends_at_the_decoders_first_token_even_if_that_is_a_repeat() -> None:
    stream = trace([1, 4, 5, 5.5, 6])
    stream.decoder_s = 3
    assert {
        name: value.median for name, value in latency_figures([stream]).items() if type(value) is Spread
    } == {
        "first token, ms": 1000,
        "second token, ms": 4000,
        "hand-off, ms": 2000,
        "first to second token, ms": 3000,
        "decode step, ms": 500,
    }


def test_the_worst_gap_includes_the_first_two_tokens() -> None:
    figures = load_figures([trace([1, 8, 10]), trace([2, 3, 6])], end_s=11)
    assert (figures["finished"], figures["output tokens/s"]) == (2, 0.6)
    assert (figures["worst gap, s"], figures["worst gap after the second token, s"]) == (7, 3)


def test_a_stream_that_hangs_counts_as_a_gap() -> None:
    figures = load_figures([trace([1, 2]), trace([1, 2], wanted=3), trace([], wanted=3)], end_s=50)
    assert (figures["finished"], figures["worst gap, s"], figures["completion p90, s"]) == (1, 48, 2)


def test_tokens_past_the_drawn_length_are_not_counted() -> None:
    stream = Trace(Request([7], output_tokens=3, max_tokens=9))
    stream.add(5, now_s=1)
    assert stream.tokens_s == [1, 1, 1]
    assert stream.should_close


@pytest.mark.parametrize(("checkpoint_tokens", "lost"), [(None, 258), (256, 2), (1024, 258)])
def test_a_preemption_loses_the_context_since_the_last_checkpoint(
    checkpoint_tokens: int | None, lost: int
) -> None:
    waited_for_room, preempted = trace([1, 90, 91], prompt=500), trace([1, 2, 3, 4, 30], prompt=255)
    assert estimate_lost_tokens([waited_for_room, preempted], 1, checkpoint_tokens) == lost


def test_a_seed_fixes_the_requests_and_no_two_prompts_begin_alike() -> None:
    first, other = Workloads(CPU, "a").mixed(), Workloads(CPU, "b").mixed()
    assert first == Workloads(CPU, "a").mixed()
    assert len({tuple(request.prompt[:4]) for request in first + other}) == len(first + other)


@pytest.mark.parametrize("profile", [CPU, GPU, dataclasses.replace(GPU, decode_pool=1 << 30)])
def test_the_mixed_load_asks_for_twice_the_pool(profile: Profile) -> None:
    requests = Workloads(profile, "a").mixed()
    demand = sum(profile.decode_bytes(len(r.prompt) + r.output_tokens) for r in requests)
    assert 2 <= demand / profile.decode_pool < 2.2
    assert all(
        r.output_tokens < r.max_tokens <= profile.engine["max_model_len"] - len(r.prompt) for r in requests
    )


def test_a_replay_shares_the_blocks_that_its_trace_does() -> None:
    recorded = [scenario.Request(0, 600, 1, block_ids=ids) for ids in ([1, 2], [1, 3])]
    first, second, cut = requests_like([*recorded, scenario.Request(0, 9999, 9999)], Workloads(CPU, "a"))
    assert first.prompt[:256] == second.prompt[:256] and first.prompt[256:260] != second.prompt[256:260]
    assert (len(first.prompt), len(cut.prompt) + cut.max_tokens) == (600, 1024)


def test_long_prompts_are_not_multiplied_by_the_warm_up() -> None:
    workloads = Workloads(dataclasses.replace(GPU, latency_prompts=(128_000,)), "a")
    assert max(len(request.prompt) for request in workloads.batch_sweep()) <= 2_000


@pytest.mark.parametrize("profile", PROFILES.values())
def test_baton_and_stock_get_the_same_engines(profile: Profile) -> None:
    config = Config.model_validate(cluster_config(profile, "model", {}))
    for role, pool in config.pools.items():
        stock = engine_arguments(profile, role)
        del stock["kv_transfer_config"]
        assert stock == pool.engine | {"kv_cache_memory_bytes": pool.pool_bytes}
