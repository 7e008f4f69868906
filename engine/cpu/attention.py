"""DeepSeek-V4's attention. A cached row is both key and value for all heads. A negative slot is no row."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.cpu.numerics import inverse_rms, rotate, widened
from engine.cpu.pages import AttentionPages, Slots

# A longer run decodes each key less often, but scores more keys that its tokens cannot see.
MAX_RUN_TOKENS = 64


def prepare_query_and_store_key(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    _padded_heads: int,
    eps: float,
    rows_per_page: int,
) -> Tensor:
    """Write the rotated keys to the sliding window. Return the queries, normalized and rotated."""
    stored = slots.numpy() >= 0
    if stored.any():  # An idle data-parallel rank's pass stores nothing.
        keys = rotate(key, positions, cos_sin).numpy()[stored]
        AttentionPages(cache, rows_per_page).write(slots.numpy()[stored], torch.from_numpy(keys))
    factor = inverse_rms(query.float(), eps).float()
    return rotate(query, positions, cos_sin).mul_(factor).to(query.dtype)


def attend(
    out: Tensor,
    query: Tensor,
    window_cache: Tensor,
    window_slots: Tensor,
    window_rows_per_page: int,
    compressed_cache: Tensor,
    compressed_slots: Tensor,
    compressed_rows_per_page: int,
    sink: Tensor,
    scale: float,
) -> None:
    """One softmax over each token's window rows, its compressed rows, and a sink that has no value."""
    window_pages = AttentionPages(window_cache, window_rows_per_page)
    compressed_pages = AttentionPages(compressed_cache, compressed_rows_per_page)
    window, compressed = window_slots.numpy(), compressed_slots.numpy()
    heads, dims = query.shape[1:]
    for run in _runs(window):
        near, sees_near = _union(window[run])
        far, sees_far = _union(compressed[run])
        keys = torch.empty(len(near) + len(far) + 1, dims, dtype=torch.float64)
        window_pages.read(near, keys[: len(near)])
        if len(far):
            compressed_pages.read(far, keys[len(near) : -1])
        keys[-1] = 0  # the sink's
        scores = query[run].double() @ keys.T
        logits = scores.numpy()
        logits *= scale
        logits[..., :-1] += np.where(np.hstack([sees_near, sees_far]), 0, -np.inf)[:, None]
        logits[..., -1] = widened(sink).numpy()[:heads]
        out[run] = scores.softmax(dim=-1) @ keys


def unrotate_output(output: Tensor, positions: Tensor, cos_sin: Tensor, _rope_dims: int) -> Tensor:
    """The values were rotated with the keys; turn them back by the query's position."""
    return rotate(output, positions, cos_sin, inverse=True)


def _runs(window_slots: Slots) -> Iterator[slice]:
    """Cut the batch into runs of consecutive tokens of one request, which share most of their keys."""
    tokens = np.arange(len(window_slots))
    own = (window_slots >= 0).sum(axis=1) - 1
    follows = window_slots[tokens, own - 1][1:] == window_slots[tokens, own][:-1]
    start = 0
    for end, joined in enumerate([*follows.tolist(), False], start=1):
        if not joined or end - start == MAX_RUN_TOKENS:
            yield slice(start, end)
            start = end


def _union(slots: Slots) -> tuple[Slots, NDArray[np.bool_]]:
    """The distinct slots in [tokens, width], and for each token whether it names them."""
    valid = slots >= 0
    if len(slots) == 1:
        return slots[valid], valid[valid][None]
    distinct, columns = np.unique(slots[valid], return_inverse=True)
    sees = np.zeros((len(slots), len(distinct)), dtype=bool)
    sees[valid.nonzero()[0], columns] = True
    return distinct, sees
