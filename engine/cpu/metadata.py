"""The Triton kernels with which vLLM builds DeepSeek-V4's attention metadata."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def map_tokens_to_requests(
    query_starts: Tensor, out: Tensor, _requests: int, mapped_tokens: int, tokens: int, **_launch: object
) -> None:
    """The batch index of each token's request; 0 for padding."""
    out.numpy()[:tokens] = 0
    out.numpy()[:mapped_tokens] = _owners(query_starts)


def map_compressed_slots(
    out: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    _table_stride: int,
    rows_per_page: int,
    _context_parallel: object,
    _interleave: int,
    ratio: int,
    no_slot: int,
    _tile: int,
) -> None:
    """The slot of the compressed key that each token completes, if it completes one."""
    owners, positions = _locate(query_starts, seq_lens)
    page, row = np.divmod(positions // ratio, rows_per_page)
    compressed = block_table.numpy()[owners, page].astype(np.int64) * rows_per_page + row
    completes = ((positions + 1) % ratio == 0) & (slots.numpy()[: len(owners)] != no_slot)
    out.numpy()[: len(owners)] = np.where(completes, compressed, no_slot)


def bound_indexer_keys(
    query_starts: Tensor,
    seq_lens: Tensor,
    key_starts: Tensor,
    first_keys: Tensor,
    _positions: Tensor,
    key_owners_out: Tensor,
    starts_out: Tensor,
    ends_out: Tensor,
    first_token: int,
    end_token: int,
    _rank: int,
    _world_size: int,
    _interleave: int,
    _tile: int,
    ratio: int,
) -> None:
    """Lay the requests' compressed keys end to end: the range that each token sees, and their owners."""
    owners, positions = (x[first_token:end_token] for x in _locate(query_starts, seq_lens))
    starts_out.numpy()[:] = first_keys.numpy()[owners]
    ends_out.numpy()[:] = starts_out.numpy() + (positions + 1) // ratio
    key_owners = _owners(key_starts)
    key_owners_out.numpy()[: len(key_owners)] = key_owners


def _owners(starts: Tensor) -> NDArray[np.int64]:
    """For ranges [starts[i], starts[i + 1]), the i of each element."""
    return np.arange(len(starts) - 1).repeat(np.diff(starts.numpy()))


def _locate(query_starts: Tensor, seq_lens: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each token's request, and its position in it."""
    owners = _owners(query_starts)
    return owners, np.arange(len(owners)) - query_starts.numpy()[owners + 1] + seq_lens.numpy()[owners]
