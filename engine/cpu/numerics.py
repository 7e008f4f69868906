"""Arithmetic that DeepSeek-V4's stand-ins share.

The order of a sum depends on the shape of the batch. So every stand-in sums in fp64 and rounds the result,
which hides the order: a request's logits are the same bits alone, batched, chunked or computed again.
(A sum within an fp64 rounding error of a tie could still round either way.)

Bookkeeping on small arrays is done in numpy, whose calls cost a fraction of torch's.
"""

import functools

import numpy as np
import torch
from torch import Tensor

ROPE_DIMS = 64


@functools.cache
def widened(weight: Tensor) -> Tensor:
    """A weight in fp64, converted once. The tensor must be one that the model keeps and never changes."""
    return weight.detach().double()


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """In fp64, the factor that gives each row of `x` (fp32 or fp64) a root mean square of one."""
    rows = x.numpy()
    squares = np.einsum("...i,...i->...", rows, rows, dtype=np.float64)[..., None]
    return torch.from_numpy((squares / rows.shape[-1] + eps) ** -0.5)


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor, *, inverse: bool = False) -> Tensor:
    """An fp32 copy of `x` [tokens, ..., dims], with interleaved RoPE applied to the last dimensions."""
    x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    pairs = x.numpy()[..., -ROPE_DIMS:].view("complex64")
    turns = _turns(cos_sin).numpy()[positions.numpy()]
    pairs *= (turns.conj() if inverse else turns).reshape(len(x), *[1] * (x.ndim - 2), ROPE_DIMS // 2)
    return x


@functools.cache
def _turns(cos_sin: Tensor) -> Tensor:
    return torch.complex(*cos_sin.double().chunk(2, dim=-1))
