from kvtransfer.layout import Footprint
from prefill.policy import PrefillPolicy


def policy_with(blocks, max_requests=8, **prompts):
    policy = PrefillPolicy(blocks, max_requests, Footprint(100, 9), batch_tokens=1000)
    for ticket, tokens in prompts.items():
        policy.add(ticket, tokens)
    return policy


def test_prompts_start_in_order_while_all_can_end():
    policy = policy_with(30, a=100, big=2000, c=100)
    assert policy.decide() == ["a"]
    policy.remove("a")
    assert policy.decide() == ["big"]


def test_seats_limit_it_and_a_waiting_prompt_can_leave():
    policy = policy_with(100, max_requests=1, a=100, b=100, c=100)
    assert policy.decide() == ["a"]
    policy.remove("b")
    assert policy.decide() == [] and policy.backlog_tokens == 200


def test_a_long_prompt_shares_steps_only_while_another_needs_them():
    policy = policy_with(200, long=9000, short=100)
    policy.decide()
    assert (policy.chunk_tokens, policy.long_tokens, policy.backlog_tokens) == (500, 9000, 9100)
    policy.computed("short", 100)
    assert policy.chunk_tokens == 0


def test_a_long_prompt_that_fills_the_pool_invites_no_short_one():
    policy = policy_with(100, long=9000)
    policy.decide()
    assert (policy.long_tokens, policy.backlog_tokens) == (0, 9000)
