"""DeepSeek-V4's linear layers, summed in fp64."""

import torch
from torch import Tensor, nn

from engine.cpu.numerics import widened


def exact(_layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, in the type of `x`."""
    wide_bias = None if bias is None else widened(bias)
    return nn.functional.linear(x.double(), widened(weight), wide_bias).to(x.dtype)


def grouped(out: Tensor, x: Tensor, weight: Tensor, _packed: bool, scale: Tensor | None) -> None:
    """`out[g] = x[g] @ weight[g].T` for each group of heads."""
    if scale is not None:
        raise NotImplementedError("the CPU platform has no scaled batched matrix product")
    out.copy_(torch.bmm(x.double(), widened(weight).mT))


def pack_weight(weight: Tensor) -> Tensor:
    """`grouped` reads a weight as it is."""
    return weight
