"""The scenario that a seed stands for: a small cluster under pressure, with a random mix of faults."""

import dataclasses
import math
import random
from collections import Counter
from collections.abc import Iterable

from baton.config import HealthConfig, RouterConfig
from deploy.simulator.costs import V4_FLASH
from deploy.simulator.scenario import Faults, Incident, Kind, Poison, Pool, Request, Scenario
from deploy.simulator.simulation import simulate
from kvtransfer.layout import Group, Layout

# Streams outgrow a pool of these blocks in tens of steps, where V4's take hundreds.
MINIATURE = Layout(1 << 20, (Group(16, 0, 1 << 20), Group(4, 7, 1 << 19), Group(8, 15, 1 << 19)))
V4_EVERY = 16


class SeedError(Exception):
    """A seed's simulation failed. Its cause is the violation, or the policy's own exception."""


def run_seeds(seeds: Iterable[int]) -> Counter[str]:
    """Returns how often each thing happened."""
    counts = Counter[str]()
    for seed in seeds:
        try:
            result = simulate(scenario_of(seed))
        except Exception as error:
            replay = f"baton simulate --seed {seed}"
            raise SeedError(f"seed {seed}: {type(error).__name__}: {error}\nReplay it: {replay}") from error
        counts.update(result.counts)
        counts.update(f"requests {c.outcome.name.lower().replace('_', ' ')}" for c in result.clients)
        counts["tokens delivered"] += sum(client.tokens for client in result.clients)
    return counts


def scenario_of(seed: int) -> Scenario:
    rng = random.Random(seed)
    layout = MINIATURE if seed % V4_EVERY else V4_FLASH
    block, steps_in_flight = layout.block_tokens, rng.choice((1, 2, 2))
    footprint, batch_tokens = layout.footprint(steps_in_flight), rng.choice((2, 8, 8)) * block
    longest_output = (4 if layout is MINIATURE else 2) * block
    seat = footprint.blocks(2 * block) + 1
    scratch = layout.scratch_blocks(steps_in_flight * batch_tokens)
    requests = [_request(rng, block, longest_output) for _ in range(rng.randint(3, 8))]
    if rng.random() < 0.15:
        poison = Poison(rng.choice((0, 0, 1, block)), rng.choice((("prefill", "decode"), ("decode",))))
        requests[0] = dataclasses.replace(requests[0], poison=poison)
    return Scenario(
        requests,
        prefill=Pool(rng.choice((1, 1, 2)), scratch + rng.randint(seat + 6, 6 * seat), rng.choice((2, 8, 8))),
        decode=Pool(
            rng.choice((1, 1, 2, 2, 3)),
            rng.choice((2, 2, 3, 4)) * seat + rng.randint(-2, 2),
            rng.choice((3, 8)),
        ),
        store_rows=rng.choice((0, seat + 2, 20 * seat, 20 * seat)),
        nodes=rng.choice((1, 2)),
        routers=rng.choice((1, 2)),
        router=RouterConfig(max_queued_requests=rng.choice((2, 64, 64)), slow_reader_s=0.05, drain_s=3),
        health=HealthConfig(suspect_s=1, kill_s=4, outage_s=rng.choice((0.5, 5, 5))),
        max_stall_s=rng.choice((0.3, 0.5)),
        checkpoint_tokens=rng.choice((0, 1, 1, 2)) * block,
        worth_tokens=block,
        fetch_tokens=block // 2,
        orphan_s=rng.choice((0.1, 30)),
        batch_tokens=batch_tokens,
        steps_in_flight=steps_in_flight,
        layout=layout,
        history=rng.choice(((), [1] * 16)),
        faults=Faults(
            delay_s=rng.choice((0, 0.005, 0.1)),
            duplicates=rng.choice((0, 0.2)),
            echoes=rng.choice((0, 0.3)),
            failed_moves=rng.choice((0, 0, 0.1, 0.6)),
            incidents=[_incident(rng) for _ in range(rng.choice((0, 1, 2, 4)))],
            restart_s=rng.choice((0, 0.3, 2)),
            recall_s=rng.choice((0, 0.1, 1)),
        ),
        seed=seed,
    )


def _request(rng: random.Random, block: int, longest_output: int) -> Request:
    output_tokens = rng.choice((rng.randint(1, 3), *[rng.randint(longest_output // 2, longest_output)] * 2))
    break_s = 0.2 + rng.random() ** 2
    return Request(
        arrival_s=rng.choice((0, 0, rng.random())),
        prompt_tokens=max(1, rng.choice((0, 1, 2, 2, 2, rng.randint(3, 16))) * block + rng.randint(-5, 2)),
        output_tokens=output_tokens,
        max_output_tokens=rng.choice((None, None, output_tokens)),
        tenant=rng.choice("aab"),
        priority=rng.choice((0, 0, 0, 1)),
        shared_tokens=rng.choice((0, block, 2 * block, 8 * block)),
        patience_s=math.exp(rng.uniform(-9, 1) if rng.random() < 0.5 else rng.uniform(-2, 1))
        if rng.random() < 0.25
        else None,
        pause=(rng.randint(1, output_tokens), rng.random()) if rng.random() < 0.1 else None,
        resumable=rng.random() < 0.8,
        breaks_s=(break_s, break_s + rng.random() ** 8) if rng.random() < 0.15 else (),
    )


def _incident(rng: random.Random) -> Incident:
    kind = rng.choice((*Kind, Kind.DRAIN, Kind.DRAIN))
    lasts_s = rng.choice((0, 0, rng.random(), *[3 * rng.random()] * 3, math.inf))
    if kind is Kind.ROUTER_LOSS:  # Clients would wait for ever if the last one stayed away.
        lasts_s = min(lasts_s, 3)
    time_s = rng.choice((0.18 + 0.4 * rng.random(), 2 * rng.random()))
    return Incident(time_s, kind, rng.choice(("prefill", "decode", "decode")), lasts_s)
