"""vLLM's CPU worker, running on the stand-ins."""

import os
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.cpu_worker import CPUWorker

from engine.cpu import stand_ins


class TorchCpuWorker(CPUWorker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        if quantization := vllm_config.model_config.quantization:
            raise NotImplementedError(f"the CPU platform cannot run quantized weights ({quantization})")
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            raise ValueError("the CPU platform needs the cache's size: set kv_cache_memory_bytes")
        # torch reads the variable on import, which may precede the platform's default.
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
        stand_ins.install(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
