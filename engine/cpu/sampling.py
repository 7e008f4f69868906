"""The sampler's ops. `logits[i]` belongs to the request in row `rows[i]` of the per-request tables."""

import numpy as np
import torch
from torch import Tensor


def sample(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    _drafting: bool,
    _use_fp64: bool,
) -> Tensor:
    """Gumbel-max sampling. The noise depends on seed and position alone, so any engine draws the same."""
    tokens = logits.argmax(dim=-1)
    for index, row in enumerate(rows.tolist()):
        if row >= 0 and (temperature := temperatures.numpy()[row]) != 0:
            generator = np.random.default_rng([int(seeds[row]) % 2**64, int(positions[index])])
            scaled = logits[index].double().numpy() / (temperature if apply_temperature else 1)
            tokens[index] = int(np.argmax(scaled + generator.gumbel(size=len(scaled))))
    return tokens


def constrain_logits(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    biased_tokens: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_tokens: Tensor,
    check_dead_ends: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for index, row in enumerate(rows.tolist()):
        scores = logits[index]
        if allowed_counts[row]:
            allowed = allowed_tokens[row, : allowed_counts[row]].long()
            kept = scores[allowed]
            scores.fill_(-torch.inf)
            scores[allowed] = kept
        scores[biased_tokens[row, : bias_counts[row]].long()] += biases[row, : bias_counts[row]]
        if positions[index] + 1 < min_lens[row]:
            stops = stop_tokens[row, : stop_counts[row]].long()
            kept = scores[stops]
            scores[stops] = -torch.inf
            # A finished grammar allows nothing but a stop.
            if check_dead_ends and may_stop_early[row] and scores.max() == -torch.inf:
                scores[stops] = kept
