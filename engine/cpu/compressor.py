"""DeepSeek-V4's compressor: every `ratio` tokens are pooled into one key.

Until its group is complete, a token's values and gate logits wait in an fp32 state cache
[blocks, rows, values + logits].
"""

import functools

import numpy as np
import torch
from torch import Tensor

from engine.cpu.numerics import inverse_rms, rotate
from engine.cpu.pages import AttentionPages, IndexerPages


def save_state(
    values: Tensor, logits: Tensor, position_bias: Tensor, positions: Tensor, state: Tensor, slots: Tensor
) -> None:
    """Store each token's values, and its logits plus the bias for its place in the group."""
    stored, width = slots.numpy() >= 0, values.shape[1]
    block, row = np.divmod(slots.numpy()[stored], state.shape[1])
    bias = position_bias.numpy()[positions.numpy()[stored] % len(position_bias)]
    state.numpy()[block, row, :width] = values.numpy()[stored]
    state.numpy()[block, row, width:] = logits.numpy()[stored] + bias


def _compress(
    page_format: type[AttentionPages | IndexerPages],
    state: Tensor,
    state_slots: Tensor,
    positions: Tensor,
    slots: Tensor,
    norm_weight: Tensor,
    eps: float,
    cos_sin: Tensor,
    cache: Tensor,
    rows_per_page: int,
    ratio: int,
) -> None:
    """For each token that completes a group: pool by a softmax per dimension, normalize, rotate, store."""
    completes = ((positions.numpy() + 1) % ratio == 0) & (slots.numpy() >= 0)
    if not completes.any():
        return
    members = state_slots.numpy()[completes]
    rows = state.numpy()[np.divmod(members.clip(min=0), state.shape[1])]
    values, logits = np.split(rows, 2, axis=-1)
    values[members < 0], logits[members < 0] = 0, -np.inf
    if members.shape[1] > ratio:
        # Groups overlap: the previous one lends the first half of its dimensions, this one the second.
        dims = len(norm_weight)
        values, logits = (np.hstack([x[:, :ratio, :dims], x[:, ratio:, dims:]]) for x in (values, logits))
    pooled = torch.from_numpy(logits).double().softmax(dim=1).mul_(torch.from_numpy(values)).sum(dim=1)
    group_starts = torch.from_numpy(positions.numpy()[completes] + 1 - ratio)
    keys = rotate(pooled * inverse_rms(pooled, eps) * norm_weight, group_starts, cos_sin)
    page_format(cache, rows_per_page).write(slots.numpy()[completes], keys)


compress_for_attention = functools.partial(_compress, AttentionPages)
compress_for_indexer = functools.partial(_compress, IndexerPages)
