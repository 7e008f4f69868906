"""DeepSeek-V4's hyper-connections: the residual is several streams [tokens, streams, hidden], mixed by
weights that each token computes from them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.cpu.numerics import inverse_rms, widened

Floats = NDArray[np.float64]


def before_layer(
    residual: Tensor,
    projection: Tensor,
    scale: Tensor,
    base: Tensor,
    streams: int,
    sinkhorn_rounds: int,
    norm_eps: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the layer's input, each stream's share of its output, and the streams' mixing matrix."""
    wide = residual.double()
    logits = _project(wide, projection, norm_eps)
    logits *= widened(scale).numpy().repeat([streams, streams, streams * streams])
    logits += widened(base).numpy()
    gates = _sigmoid(logits[:, : 2 * streams])
    mixing = _sinkhorn(logits[:, 2 * streams :].reshape(-1, streams, streams), sinkhorn_rounds, eps)
    return (
        _blend(wide, gates[:, :streams] + eps).to(residual.dtype),
        torch.from_numpy((2 * gates[:, streams:]).astype(np.float32)),
        torch.from_numpy(mixing.astype(np.float32, order="C")),
    )


def after_layer(output: Tensor, residual: Tensor, shares: Tensor, mixing: Tensor) -> Tensor:
    """Mix the streams, and add to each its share of the layer's output."""
    weights = torch.cat([mixing.mT, shares.view(len(output), -1, 1)], dim=2)
    sources = torch.cat([residual, output[:, None]], dim=1)
    return torch.bmm(weights.double(), sources.double()).to(output.dtype)


def before_head(
    residual: Tensor, projection: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float
) -> Tensor:
    """Blend the streams into one."""
    wide = residual.double()
    logits = _project(wide, projection, norm_eps) * widened(scale).numpy() + widened(base).numpy()
    return _blend(wide, _sigmoid(logits) + eps).to(residual.dtype)


def _project(residual: Tensor, projection: Tensor, norm_eps: float) -> Floats:
    flat = residual.flatten(1)
    return torch.nn.functional.linear(flat, widened(projection)).numpy() * inverse_rms(flat, norm_eps).numpy()


def _blend(residual: Tensor, weights: Floats) -> Tensor:
    return torch.from_numpy(np.einsum("ts,tsh->th", weights, residual.numpy()))


def _sigmoid(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _sinkhorn(logits: Floats, rounds: int, eps: float) -> Floats:
    """Make each matrix nearly doubly stochastic: a softmax by row, then columns and rows in turn."""
    matrix = logits.transpose(1, 2, 0).copy()  # tokens innermost, where numpy vectorizes
    matrix = np.exp(matrix - matrix.max(axis=1, keepdims=True))
    matrix = matrix / matrix.sum(axis=1, keepdims=True) + eps
    for turn in range(2 * rounds - 1):
        matrix /= np.add.reduce(matrix, axis=turn % 2, keepdims=True, initial=eps)
    return matrix.transpose(2, 0, 1)
