import asyncio

import numpy as np
import pytest
from running import GREEDY, SEEDED, eventually, job, prompt
from tapping import compare_bytes

# Both sides of every block and window boundary. Beyond 2,050 tokens the indexer starts to choose.
LENGTHS = [
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    63,
    64,
    65,
    127,
    128,
    129,
    191,
    192,
    255,
    256,
    257,
    319,
    383,
    511,
    512,
    513,
]
LENGTHS += [1023, 1024, 2300]
GROUPS = range(5)


async def test_logits_equal_one_plain_engine_and_the_decoder_computes_no_prompt_token(cluster, plain):
    jobs = [job(length, 6, SEEDED if number % 2 else GREEDY) for number, length in enumerate(LENGTHS)]
    with cluster.counting() as counts, cluster.tap.recording() as records:
        answers = await cluster.answers(jobs)
    expected = plain.answers(jobs)
    assert [length for length, a, b in zip(LENGTHS, answers, expected, strict=True) if a != b] == []
    assert answers[0].logits.shape == (6, 1024)
    assert counts["computed_tokens/decode"] == 5 * len(jobs)
    assert counts["computed_tokens/prefill"] == sum(LENGTHS)
    compared = compare_bytes(records)
    assert compared["handed off"] > 5 * len(jobs) and not compared["different"]


@pytest.mark.parametrize("group", GROUPS)
async def test_both_comparisons_fail_on_a_damaged_cache(cluster, plain, group):
    one = job(300, 90 if group == 4 else 6, seed=group)  # The slowest compressor next writes at 384.
    cluster.tap.damage("unnoticed", group)
    with cluster.tap.recording() as records:
        answer = await cluster.answer(*one)
    assert not np.array_equal(answer.logits, plain.answers([one])[0].logits)
    assert compare_bytes(records)["different"] == 1


@pytest.mark.parametrize("group", GROUPS)
async def test_one_flipped_bit_in_transit_is_never_decoded_from(cluster, plain, group):
    one = job(300, 6, SEEDED, seed=10 + group)
    cluster.tap.damage("transit", group)
    with cluster.counting() as counts:
        assert [await cluster.answer(*one)] == plain.answers([one])
    assert counts["damaged_moves"] == 1


async def test_the_body_moves_while_the_prompt_is_still_being_computed(cluster):
    tokens_seen = []
    with cluster.tap.switch("hold"):
        answer = asyncio.create_task(cluster.answer(*job(4000, 2, seed=1), on_token=tokens_seen.append))
        await eventually(cluster.tap.is_holding)
        assert tokens_seen == []
    assert len((await answer).tokens) == 2
    cluster.tap.is_holding()


@pytest.mark.parametrize("tail", [0, 40])
async def test_body_blocks_that_the_decoder_holds_are_not_sent(cluster, plain, tail):
    shared = prompt(1024, seed=f"shared {tail}")
    jobs = [(shared + prompt(tail, seed), {"max_tokens": 4, **GREEDY}) for seed in range(2)]
    moved, answers = [], []
    for one in jobs:
        with cluster.counting() as counts, cluster.tap.recording() as records:
            answers.append(await cluster.answer(*one))
        moved.append((compare_bytes(records)["handed off"], counts["transfer_bytes"]))
    assert answers == plain.answers(jobs)
    assert moved[0][0] - moved[1][0] == 4
    assert 0 < moved[1][1] < moved[0][1]


async def test_a_one_token_answer_needs_no_decoder(cluster, plain):
    one = job(100, 1)
    with cluster.counting() as counts:
        assert [await cluster.answer(*one)] == plain.answers([one])
    assert counts["transfer_bytes"] == counts["computed_tokens/decode"] == 0
