"""Makes a CPU engine sleep for as long as an H200 computes. Name `hollow.Extension` as its extension."""

import time

import torch
from vllm.models.deepseek_v4.cpu.model import DeepseekV4ForCausalLM
from vllm.v1.worker.cpu.utils import CPUKVBlockZeroer

from deploy.simulator.costs import H200
from profiles import HOLLOW

# A step with more tokens than the largest batch is a prefill.
_DECODE_TOKENS = HOLLOW.engine["max_num_seqs"]


class Extension:
    """vLLM imports it in the engine's process, before the model loads."""


def _sleep(
    model: DeepseekV4ForCausalLM, input_ids: torch.Tensor, positions: torch.Tensor, **_: object
) -> torch.Tensor:
    step = H200.prefill if len(positions) > _DECODE_TOKENS else H200.decode
    time.sleep(step.seconds(len(positions), int(positions.sum())))
    return torch.zeros(len(positions), model.config.hidden_size, dtype=model.config.dtype)


DeepseekV4ForCausalLM.forward = _sleep
CPUKVBlockZeroer.zero_block_ids = lambda *_: None  # It would take three times as long as the sleep.
