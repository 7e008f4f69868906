"""How vLLM is configured when it has neither a GPU nor compiled CPU kernels.

A process may build a configuration here for a model that runs elsewhere, so nothing is refused in this
module. The worker and the stand-ins refuse what they cannot compute.
"""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

if TYPE_CHECKING:
    from argparse import ArgumentParser

    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

V4_BLOCK_TOKENS = 256


def is_deepseek_v4(config: VllmConfig) -> bool:
    return config.model_config is not None and config.model_config.hf_config.model_type == "deepseek_v4"


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """No named architecture, so that vLLM chooses plain torch wherever it can."""
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has none for the CPU."""

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """None, or vLLM's NIXL connector would pin every engine to the same core."""
        return []

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "engine.cpu.communicator.Communicator"

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        _set_defaults_before_vllm_does()

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Unlike the parent, leaves the executor, chunking, prefix caching and async scheduling as asked."""
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "engine.cpu.worker.TorchCpuWorker"
        if is_deepseek_v4(vllm_config):
            vllm_config.cache_config.block_size = V4_BLOCK_TOKENS
        vllm_config.kernel_config.enable_jit_warmup = False
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        # Engines share the host, and each would bind its ranks to the same cores.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("OMP_NUM_THREADS", "1")

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        """The backend of every model but DeepSeek-V4, whose layers name their own."""
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise NotImplementedError("the CPU platform has latent and sparse attention for DeepSeek-V4 only")
        return "engine.cpu.dense_attention.BlockOutermostBackend"


@functools.cache
def _set_defaults_before_vllm_does() -> None:
    """Make every `VllmConfig` eager, and synchronous unless it asks otherwise.

    vLLM turns an unset `async_scheduling` into True before it calls any platform hook, and from then on
    it looks like the caller's choice.
    """
    from vllm.config import VllmConfig

    resolve = VllmConfig.__post_init__

    @functools.wraps(resolve)
    def resolve_with_defaults(config: VllmConfig) -> None:
        if config.model_config is not None:
            config.model_config.enforce_eager = True
        if config.scheduler_config.async_scheduling is None:
            config.scheduler_config.async_scheduling = False
        resolve(config)

    VllmConfig.__post_init__ = resolve_with_defaults
