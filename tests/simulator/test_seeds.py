"""The seeds pass, reach what they are meant to reach, and fail when a policy is broken."""

import pytest

from decode.policy import DecodePolicy, Stage
from deploy.simulator.scenario import Kind
from deploy.simulator.seeds import SeedError, run_seeds, scenario_of
from deploy.simulator.simulation import simulate
from kvtransfer.layout import Footprint
from kvtransfer.shelf import Shelf
from prefill.policy import PrefillPolicy
from router import dispatcher
from router.dispatcher import Dispatcher
from router.migration import Migrations
from router.trials import Trials

SEEDS = range(1000)


def test_every_seed_passes_and_together_they_meet_every_fault():
    stages = ("queued", "reserving", "prefilling", "decoding", "suspended", "resting")
    assert set(run_seeds(SEEDS)) >= {
        *(f"cancels while {stage}" for stage in stages),
        *(f"requests {end}" for end in ("finished", "refused", "failed", "too long")),
        *("duplicates", "echoes", "failed moves", "poisoned workers", "broken calls"),
        *(kind.value for kind in Kind),
        *(f"failures by {cause}" for cause in ("poison", "faults", "an outage")),
        *("migrations", "checkpoints", "recoveries", "adoptions", "refused adoptions", "expired orphans"),
        *(f"prefixes from {place}" for place in ("its own pool", "a store", "a peer")),
        *("refused grants", "retractions", "evictions", "revocations", "shortages", "suspensions"),
    }


def test_a_seed_replays_exactly():
    def outcome(seed):
        result = simulate(scenario_of(seed))
        return result.counts, [(client.outcome, client.last_token_s) for client in result.clients]

    assert [outcome(seed) for seed in range(40)] == [outcome(seed) for seed in range(40)]


def forget_windows(_, footprint, tokens):
    return tokens // footprint.block_tokens + 1


def ignore_growth(advanced, policy, ticket, tokens):
    advanced(policy, ticket, 0)


def grant_everything(admit, policy, *request):
    policy._spare += 1000
    granted = admit(policy, *request)
    policy._spare -= 1000
    return granted


def never_rotate(decide, policy, now_s):
    return decide(policy, 0)


def keep_a_block(remove, policy, ticket):
    remove(policy, ticket)
    policy._spare -= not policy._seats and policy._spare % 2


def start_every_prompt(decide, policy):
    policy._spare = 1000
    return decide(policy)


def keep_a_row(release, shelf, rows):
    release(shelf, rows[1:])


def deliver_on_arrival(output, router, worker, ticket, *rest):
    if (stream := router.placed.get(ticket)) and worker == stream.decoder:
        stream.stage = dispatcher.Stage.DECODING
    return output(router, worker, ticket, *rest)


def reuse_tickets(place, router, stream, *rest):
    stream.epoch = 0
    place(router, stream, *rest)


def ignore_late_grants(event, router, worker, news):
    known = news.ticket in router.placed or news.ticket in router.migrations.by_ticket
    return event(router, worker, news) if known else []


def forget_the_streams(_, router, member, stream, reason):
    router.suspend(stream)


def give_up_at_once(_, router, stream, reason, moving=False):
    router._fail(stream, reason)


def never_restore(decide, policy, now_s):
    stored, policy._stages[Stage.STORED] = policy._stages[Stage.STORED], {}
    decisions = decide(policy, now_s)
    policy._stages[Stage.STORED] = stored
    return decisions


def deliver_before_it_has_left(output, router, worker, ticket, *rest):
    if migration := router.migrations.by_ticket.get(ticket):
        worker, ticket = migration.source, migration.stream.ticket
    return output(router, worker, ticket, *rest)


def drop_the_early_tokens(complete, migrations, stream):
    if migration := complete(migrations, stream):
        migration.early.clear()
    return migration


def abort_silently(_, migrations, stream, tick):
    migrations.complete(stream)


def deliver_before_the_answer(adopt, router, stream, *claim):
    adopt(router, stream, *claim)
    if stream.stage is dispatcher.Stage.ADOPTING:
        stream.stage = dispatcher.Stage.DECODING


def drop_the_backlog(event, router, worker, news):
    if (stream := router.placed.get(news.ticket)) and stream.stage is dispatcher.Stage.ADOPTING:
        stream.early.clear()
    return event(router, worker, news)


def try_together(_, trials):
    return frozenset()


def never_give_up(failed, trials, stream, moving):
    stream.failures = min(stream.failures, 1)
    return failed(trials, stream, moving)


def keep_without_holding(keep, shelf, name, snapshot, now_s):
    keep(shelf, name, snapshot, now_s)
    shelf.release([block.row for block in snapshot.blocks])


@pytest.mark.parametrize(
    ("owner", "method", "sabotage", "violation"),
    [
        (Footprint, "blocks", forget_windows, "overbooked|short of blocks|more prompts than its pool"),
        (DecodePolicy, "advanced", ignore_growth, "short of blocks"),
        (DecodePolicy, "admit", grant_everything, "overbooked"),
        (DecodePolicy, "decide", never_rotate, "stalled for"),
        (DecodePolicy, "decide", never_restore, "deadlock|stalled for"),
        (DecodePolicy, "remove", keep_a_block, "is empty, but offers|deadlock"),
        (PrefillPolicy, "decide", start_every_prompt, "more prompts than its pool"),
        (Shelf, "release", keep_a_row, "the store counts"),
        (Dispatcher, "output", deliver_on_arrival, "wrong token"),
        (Dispatcher, "_place", reuse_tickets, "wrong token|deadlock|livelock"),
        (Dispatcher, "event", ignore_late_grants, "still holds|deadlock"),
        (Dispatcher, "_retry", give_up_at_once, "failed without cause"),
        (Dispatcher, "_take_off", forget_the_streams, "deadlock"),
        (Dispatcher, "output", deliver_before_it_has_left, "wrong token"),
        (Migrations, "complete", drop_the_early_tokens, "wrong token"),
        (Migrations, "abort", abort_silently, "remembers a stream"),
        (Dispatcher, "adopt", deliver_before_the_answer, "wrong token"),
        (Dispatcher, "event", drop_the_backlog, "wrong token"),
        (Trials, "taken", try_together, "two streams on trial"),
        (Trials, "failed", never_give_up, "has killed"),
        (Shelf, "keep", keep_without_holding, "the store counts"),
    ],
    ids=lambda value: value.__name__ if callable(value) else "",
)
def test_a_broken_policy_fails_a_seed_that_replays(monkeypatch, owner, method, sabotage, violation):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments, **named: sabotage(original, *arguments, **named))
    with pytest.raises(SeedError, match=f"ViolationError: .*({violation})") as first:
        run_seeds(SEEDS)
    seed = int(str(first.value).rpartition("baton simulate --seed ")[2])
    with pytest.raises(SeedError) as again:
        run_seeds([seed])
    assert str(again.value) == str(first.value)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(58873, id="an orphan kills its decoder while it is being adopted"),
        pytest.param(80953, id="a new router places a last token before it has met a decoder"),
    ],
)
def test_a_rare_order_of_events(seed):
    assert run_seeds([seed])["tokens delivered"]
