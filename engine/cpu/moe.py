"""The mixture of experts: DeepSeek-V4's two routers, and SwiGLU experts."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, silu
from vllm.distributed import get_ep_group

from engine.cpu.numerics import widened


def route_by_token(
    logits: Tensor,
    experts: Tensor,
    _top_k: int,
    _scoring: str,
    _shared_experts: int,
    _expert_count: int,
    total_weight: float,
) -> tuple[Tensor, Tensor]:
    """Weigh the experts that the token's id has already chosen."""
    return _weigh(_affinity(logits), experts.numpy(), total_weight)


def route_by_score(
    _hidden: Tensor,
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    _renormalize: bool,
    _scoring: str,
    _shared_experts: int,
    total_weight: float,
    _scale_output: bool,
) -> tuple[Tensor, Tensor]:
    """Choose experts by affinity plus bias, and weigh them by affinity alone."""
    affinity = _affinity(logits)
    experts = np.argsort(-(affinity + bias.numpy()), axis=1, kind="stable")[:, :top_k]
    return _weigh(affinity, experts, total_weight)


def run_experts(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    experts: Tensor,
    weigh_input: bool,
    activation: str,
    _isa: str,
    *,
    swiglu_limit: float | None,
    is_sharded: bool = False,
) -> None:
    """For each token, the weighted sum of its experts' outputs. If sharded, of those that this rank has."""
    if activation != "silu" or gate_up_bias is not None or down_bias is not None or weigh_input:
        raise NotImplementedError("the CPU platform has only SwiGLU experts, unbiased and weighed on output")
    inputs, chosen = x.double().numpy(), experts.numpy()
    if is_sharded:
        chosen = chosen - get_ep_group().rank_in_group * len(gate_up)
    total = np.zeros_like(inputs)
    for expert in set(chosen.ravel().tolist()).intersection(range(len(gate_up))):
        tokens, ranks = (chosen == expert).nonzero()
        gate, up = linear(torch.from_numpy(inputs[tokens]), widened(gate_up)[expert]).chunk(2, dim=-1)
        if swiglu_limit is not None:
            gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
        output = linear(silu(gate) * up, widened(down)[expert])
        total[tokens] += output.numpy() * weights.numpy()[tokens, ranks, None]
    out.copy_(torch.from_numpy(total))


def pack_weight(weight: Tensor, out: Tensor, _isa: str) -> None:
    """`run_experts` reads a weight as it is."""
    out.copy_(weight)


def _affinity(logits: Tensor) -> NDArray[np.float64]:
    """The square root of softplus."""
    return np.sqrt(np.logaddexp(logits.double().numpy(), 0))


def _weigh(
    affinity: NDArray[np.float64], experts: NDArray[np.integer], total: float
) -> tuple[Tensor, Tensor]:
    weights = affinity[np.arange(len(experts))[:, None], experts]
    weights *= total / weights.sum(axis=1, keepdims=True)
    return torch.from_numpy(weights.astype(np.float32)), torch.from_numpy(experts.astype(np.int32))
