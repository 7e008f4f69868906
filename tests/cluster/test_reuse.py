"""Each prefix is computed, sent and held once, and a warm answer is the cold one bit for bit."""

import pytest
from running import GREEDY, SEEDED, job, prompt

from baton import AsyncClient


def sharing(tokens, count, seed, max_tokens=4):
    prefix = prompt(tokens, seed)
    jobs = [job(40 + number, max_tokens, (GREEDY, SEEDED)[number % 2], seed) for number in range(count)]
    return [(prefix + own, sampling) for own, sampling in jobs]


async def next_turn(cluster, one):
    answer = await cluster.answer(*one)
    question, sampling = job(30, 4, SEEDED)
    return one[0] + answer.tokens + question, sampling


@pytest.mark.parametrize("max_tokens", [pytest.param(1, marks=pytest.mark.slow), 12])
async def test_simultaneous_prompts_compute_and_send_their_new_prefix_once(cluster, plain, max_tokens):
    jobs = sharing(1280, 5, f"together {max_tokens}", max_tokens)
    jobs[0] = (jobs[0][0] + prompt(300), jobs[0][1])  # So the others part from it before its end.
    with cluster.counting() as counts, cluster.tap.recording() as records:
        answers = await cluster.answers(jobs)
    assert answers == plain.answers(jobs)
    assert sorted(answer.cached_tokens for answer in answers) == [0, *[1280] * 4]
    assert counts["computed_tokens/prefill"] == sum(len(tokens) for tokens, _ in jobs) - 4 * 1280
    assert counts["cached_tokens"] == 4 * 1280
    body = {r["block"] for r in records if r["event"] == "offered" and r["named"] and r["index"] < 5}
    sent = [r["block"] for r in records if r["event"] == "handed off" and r["block"] in body]
    assert sorted(sent) == (sorted(body) if max_tokens > 1 else [])


async def test_a_prefix_is_kept_where_prompts_have_parted(cluster, plain):
    jobs = [(tokens + prompt(260, tokens[-1]), sampling) for tokens, sampling in sharing(512, 3, "parting")]
    answers = [await cluster.answer(*one) for one in jobs]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 512]
    assert answers[2:] == plain.answers(jobs[2:])


@pytest.mark.parametrize(("length", "answer"), [(490, 30), (511, 4), (512, 2)])
async def test_the_next_turn_starts_from_the_decoders_last_block(cluster, plain, length, answer):
    with cluster.counting():
        turn = await next_turn(cluster, job(length, answer, seed="turns"))
    with cluster.counting() as counts:
        warm = await cluster.answer(*turn)
    assert [warm] == plain.answers([turn])
    assert warm.cached_tokens == 512 and counts["computed_tokens/prefill"] == len(turn[0]) - 512
    assert counts["fetched_prefixes"] == 1


async def test_a_damaged_prefix_is_computed_again_and_replaced(cluster, plain):
    cluster.tap.damage("boundary", 0)
    with cluster.counting():
        turn = await next_turn(cluster, job(250, 10, seed="damaged"))
    with cluster.counting() as counts:
        answers = [await cluster.answer(*turn) for _ in range(2)]
    assert answers == plain.answers([turn]) * 2
    assert [answer.cached_tokens for answer in answers] == [0, 256] and counts["damaged_moves"] == 1


async def test_the_comparison_fails_on_a_prefix_with_a_damaged_window(cluster, plain):
    with cluster.counting():
        turn = await next_turn(cluster, job(250, 10, seed="unnoticed"))
    cluster.tap.damage("unnoticed", 0)
    warm = await cluster.answer(*turn)
    assert warm.cached_tokens == 256 and [warm] != plain.answers([turn])


async def test_only_tenants_of_one_group_share(cluster):
    async def cached(tenant):
        stream = client.generate(prompt(300, "groups"), max_tokens=1, tenant=tenant)
        return [response async for response in stream][-1].usage.cached_tokens

    async with AsyncClient(cluster.grpc) as client:
        tenants = ("", "friends", "ann", "bob", "friends")
        assert [await cached(tenant) for tenant in tenants] == [0, 0, 0, 256, 256]


async def test_choices_share_one_prefill_and_prompt_logprobs_skip_nothing(cluster):
    body = {"prompt": prompt(530, "choices"), "max_tokens": 2}
    with cluster.counting() as counts:
        assert cluster.http.post("/v1/completions", json={**body, "n": 4}).is_success
    assert counts["computed_tokens/prefill"] == 512 + 4 * 18
    reply = cluster.http.post("/v1/completions", json={**body, "prompt_logprobs": 0}).json()
    assert all(reply["choices"][0]["prompt_logprobs"][1:])
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
