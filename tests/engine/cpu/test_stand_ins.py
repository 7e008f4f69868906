"""What the comparison with transformers is too coarse to see."""

import pytest
import torch

from engine.cpu import indexer, moe, sampling


def test_the_indexer_keeps_the_best_visible_keys_and_the_earliest_of_a_tie():
    scores = torch.tensor([[0.0, 2.0, 0.0, 1.0, 9.0], [1.0, 2.0, 9.0, 9.0, 9.0]])
    chosen = torch.empty(2, 3, dtype=torch.int32)
    indexer.select(scores, torch.tensor([4, 2]), None, None, 64, chosen)
    assert [sorted(row) for row in chosen.tolist()] == [[0, 1, 3], [-1, 0, 1]]


@pytest.mark.parametrize(("limit", "activation"), [(None, 50.0), (30.0, 30.0)])
def test_experts_clamp_at_the_models_limit(limit, activation):
    out, x = torch.empty(1, 1), torch.tensor([[50.0]])
    routing = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32)
    weights = torch.ones(1, 2, 1), torch.ones(1, 1, 1), None, None
    moe.run_experts(out, x, *weights, *routing, False, "silu", "vec", swiglu_limit=limit)
    assert out.item() == pytest.approx(activation**2)


def test_sampling_follows_the_tempered_distribution():
    draws, temperature = 2000, 2.0
    chances = torch.tensor([0.7, 0.2, 0.1, 0.0])
    logits = (chances.log() * temperature).expand(draws, -1)
    request = torch.zeros(draws, dtype=torch.int32), torch.tensor([temperature]), torch.tensor([-5])
    tokens = sampling.sample(logits, *request, torch.arange(draws), True, False, False)
    assert torch.allclose(tokens.bincount(minlength=4) / draws, chances, atol=0.03)
