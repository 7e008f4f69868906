"""DeepSeek-V4's indexer, which chooses the compressed keys that a token attends to."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from engine.cpu.numerics import rotate
from engine.cpu.pages import IndexerPages, quantize

# Bounds the [tokens, heads, keys] scores that exist at once.
MAX_SCORED_TOKENS = 64


def prepare_query(
    positions: Tensor,
    query: Tensor,
    cos_sin: Tensor,
    query_out: Tensor,
    head_weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    head_weights_out: Tensor,
) -> None:
    """Rotate and quantize the queries, and fold every scale into the heads' weights."""
    values, scale = quantize(rotate(query, positions, cos_sin))
    query_out.copy_(values)
    head_weights_out.copy_(head_weights * scale[..., 0] * (softmax_scale * head_scale))


def score(
    query: Tensor,
    cache: Tensor,
    head_weights: Tensor,
    key_counts: Tensor,
    block_table: Tensor,
    rows_per_page: int,
    width: int,
) -> Tensor:
    """For each token and key, the weighted sum over heads of `relu(query . key)`.

    Each token has its own row in `block_table`. Scores past its `key_counts` mean nothing.
    """
    pages, tables = IndexerPages(cache, rows_per_page), block_table.numpy()
    scores = torch.empty(len(query), width)
    table_changes = np.flatnonzero((tables[1:] != tables[:-1]).any(axis=1)) + 1
    for start, end in pairwise([0, *table_changes.tolist(), len(query)]):
        page, row = np.divmod(np.arange(key_counts.numpy()[start:end].max()), rows_per_page)
        keys = pages.read(tables[start, page].astype(np.int64) * rows_per_page + row).double()
        for first in range(start, end, MAX_SCORED_TOKENS):
            run = slice(first, min(first + MAX_SCORED_TOKENS, end))
            per_head = (query[run].double() @ keys.T).relu_()
            scores[run, : len(keys)] = (head_weights[run, None].double() @ per_head)[:, 0]
    return scores


def select(
    scores: Tensor,
    key_counts: Tensor,
    _block_table: Tensor,
    _slots_out: Tensor,
    _rows_per_page: int,
    out: Tensor,
) -> None:
    """Fill `out` with the indices of each token's best keys, then with -1."""
    counts, chosen = key_counts.numpy(), out.numpy()
    ranks = np.arange(chosen.shape[1])
    chosen[:] = np.where(ranks < counts[:, None], ranks, -1)
    for token in np.flatnonzero(counts > len(ranks)):
        # Scores tie at zero, and only a stable sort breaks ties the same way in every batch.
        chosen[token] = np.argsort(-scores.numpy()[token, : counts[token]], kind="stable")[: len(ranks)]
