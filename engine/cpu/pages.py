"""The bytes of DeepSeek-V4's caches.

One layer's cache is a [blocks, bytes] view into the allocation that all layers share, so it is indexed and
never reshaped by copy. Each of its pages holds all its data rows, then all their scale rows. A *slot* is
`block * rows_per_page + row`.

| Key | Data row | Scale row |
|---|---|---|
| Attention | 448 FP8 values, then the 64 rotated ones in bf16 | 7 biased exponents, then padding |
| Indexer | 128 FP8 values | one fp32 |
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.cpu.numerics import ROPE_DIMS

Slots = NDArray[np.integer]

FP8_MAX = 448.0
FP8_DIMS = 448
SCALE_GROUPS = 7
EXPONENT_BIAS = 127
INDEXER_DIMS = 128


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values and, for each row, the fp32 power of two that scales them back."""
    values = x.bfloat16().float().numpy()
    peak = np.maximum(np.abs(values).max(axis=-1, keepdims=True), 1e-4)
    scale = np.exp2(np.ceil(np.log2(peak.astype(np.float64) / FP8_MAX))).astype(np.float32)
    return torch.from_numpy(values / scale).to(torch.float8_e4m3fn), torch.from_numpy(scale)


def _dequantize(data: NDArray[np.uint8], scale: NDArray[np.float32]) -> Tensor:
    """Moved into an fp16, the bits of an FP8 read as 1/256 of its value; torch's own cast is much slower."""
    bits = data.view(np.int8).astype(np.int16)
    bits <<= 7
    bits &= ~0x4000  # the copy of the sign that widening left in the exponent
    return torch.from_numpy(bits).view(torch.float16).float().mul_(torch.from_numpy(scale * 256))


class _Pages:
    data_bytes: int
    scale_bytes: int

    def __init__(self, cache: Tensor, rows_per_page: int) -> None:
        pages, shape = cache.numpy(), (len(cache), rows_per_page, -1)
        data_end = rows_per_page * self.data_bytes
        self.rows_per_page = rows_per_page
        self.data = pages[:, :data_end].reshape(shape)
        self.scales = pages[:, data_end : data_end + rows_per_page * self.scale_bytes].reshape(shape)


class AttentionPages(_Pages):
    data_bytes = FP8_DIMS + 2 * ROPE_DIMS
    scale_bytes = SCALE_GROUPS + 1

    def write(self, slots: Slots, keys: Tensor) -> None:
        block, row = np.divmod(slots, self.rows_per_page)
        values, scale = quantize(keys[:, :FP8_DIMS].unflatten(1, (SCALE_GROUPS, -1)))
        self.data[block, row, :FP8_DIMS] = values.view(torch.uint8).flatten(1).numpy()
        self.data[block, row, FP8_DIMS:] = keys[:, FP8_DIMS:].bfloat16().view(torch.uint8).numpy()
        self.scales[block, row, :SCALE_GROUPS] = np.log2(scale.numpy()[..., 0]).round() + EXPONENT_BIAS
        self.scales[block, row, SCALE_GROUPS] = 0

    def read(self, slots: Slots, out: Tensor) -> None:
        """Fill `out` [slots, 512] with the keys."""
        block, row = np.divmod(slots, self.rows_per_page)
        data = self.data[block, row]
        # A biased exponent above 23 zero bits is that power of two as an fp32.
        scale = (self.scales[block, row, :SCALE_GROUPS, None].astype(np.int32) << 23).view(np.float32)
        values = data[:, :FP8_DIMS].reshape(len(slots), SCALE_GROUPS, -1)
        out[:, :FP8_DIMS] = _dequantize(values, scale).flatten(1)
        out[:, FP8_DIMS:] = torch.from_numpy(data[:, FP8_DIMS:]).view(torch.bfloat16)


class IndexerPages(_Pages):
    data_bytes = INDEXER_DIMS
    scale_bytes = 4

    def write(self, slots: Slots, keys: Tensor) -> None:
        block, row = np.divmod(slots, self.rows_per_page)
        values, scale = quantize(keys)
        self.data[block, row] = values.view(torch.uint8).numpy()
        self.scales[block, row] = scale.view(torch.uint8).numpy()

    def read(self, slots: Slots) -> Tensor:
        block, row = np.divmod(slots, self.rows_per_page)
        return _dequantize(self.data[block, row], self.scales[block, row].view(np.float32))
