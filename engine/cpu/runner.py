"""The model runner's bookkeeping, which is the same for every model.

The runner keeps tables with a row for each live request. The i-th request of a batch has row `rows[i]`, and
its tokens are `[query_starts[i], query_starts[i + 1])` of the batch.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def gather_block_table(table: Tensor, out: Tensor, rows: Tensor, block_counts: Tensor, _padded: int) -> None:
    """Copy the requests' block ids into batch order."""
    source, target, counts = table.numpy(), out.numpy(), block_counts.numpy()
    for index, row in enumerate(rows.tolist()):
        target[index, : counts[row]] = source[row, : counts[row]]


def map_slots(
    table: Tensor,
    out: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_tokens: int,
    enabled: bool,
    no_slot: int,
) -> None:
    """The cache slot that each token writes."""
    slots = out.numpy()
    slots[:] = no_slot
    if enabled:
        owners = rows.numpy().repeat(np.diff(query_starts.numpy()[: len(rows) + 1]))
        block, offset = np.divmod(positions.numpy()[: len(owners)], block_tokens)
        slots[: len(owners)] = table.numpy()[owners, block].astype(np.int64) * block_tokens + offset


def load_prompt_tokens(
    input_ids: Tensor,
    next_tokens: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    tokens: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    """Give each request that still prefills its next chunk, and note the token after the chunk."""
    for row, span in _spans(rows, query_starts):
        start, prefill_len = computed.numpy()[row], prefill_lens.numpy()[row]
        if start < prefill_len:
            end = start + span.stop - span.start
            input_ids[span] = tokens[row, start:end]
            next_tokens[0, row] = tokens[row, end] if end < prefill_len else 0


def set_positions(
    rows: Tensor, query_starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    """Each token's position, and each request's length after this step."""
    seq_lens.zero_()
    for index, (row, span) in enumerate(_spans(rows, query_starts)):
        start = computed.numpy()[row]
        seq_lens.numpy()[index] = end = start + span.stop - span.start
        positions.numpy()[span] = np.arange(start, end)


def load_sampled_tokens(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    _drafts: Tensor,
    _logit_starts: Tensor,
    logit_count: int,
    sampled_per_step: int,
) -> Tensor:
    """Give each decoding request its last sampled token. Return the tokens whose logits are wanted."""
    if logit_count != len(rows) or sampled_per_step != 1:
        raise NotImplementedError("the CPU platform has no speculative decoding")
    last_tokens = query_starts.numpy()[1 : len(rows) + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[: len(rows)] > prefill_lens.numpy()[rows.numpy()]
    input_ids.numpy()[last_tokens[decoding]] = last_sampled.numpy()[rows.numpy()[decoding]].ravel()
    return torch.from_numpy(last_tokens)


def record_step(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    query_starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    """Append the sampled tokens to their requests, and count what the step computed."""
    query_lens = np.zeros(len(rows), dtype=int) if query_starts is None else np.diff(query_starts.numpy())
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled.numpy()[index, : sampled_counts.numpy()[index]]:
            tokens.numpy()[row, lengths.numpy()[row]] = last_sampled.numpy()[row] = token
            lengths.numpy()[row] += 1
            if token_counts is not None:
                token_counts.numpy()[row, token] += 1
        computed.numpy()[row] += query_lens[index] - rejected_counts.numpy()[index]


def next_prompt_tokens(
    token_count: int, query_starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """For each token of the batch the one that follows it, whose logprob the prompt reports."""
    out = torch.zeros(token_count, dtype=torch.int64)
    for row, span in _spans(rows, query_starts):
        following = tokens[row, computed.numpy()[row] + 1 :][: span.stop - span.start]
        out[span][: len(following)] = following
    return out


def _spans(rows: Tensor, query_starts: Tensor) -> Iterator[tuple[int, slice]]:
    """Each request's row, and its tokens in the batch."""
    starts = query_starts.tolist()
    for index, row in enumerate(rows.tolist()):
        yield row, slice(starts[index], starts[index + 1])
