"""Has vLLM resolve and validate both pools of each configuration on stdin, as if on a node of 8 H200."""

import os
import sys
from types import ModuleType


def pretend():
    os.environ.pop("BATON_PLATFORM", None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C"):  # They need a driver.
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    import torch
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H200",
        "get_device_total_memory": 143_771 << 20,
        "device_count": 8,
    }
    for name, value in answers.items():
        setattr(NonNvmlCudaPlatform, name, classmethod(lambda *_, value=value, **__: value))
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, name, lambda _: True)
    vllm.platforms.current_platform = NonNvmlCudaPlatform()


def validate(line):
    from baton.config import Config
    from engine.arguments import worker_config

    config = Config.model_validate_json(line)
    for role, pool in config.pools.items():
        last = {"data_parallel_rank": pool.group_size - 1, "data_parallel_address": "127.0.0.1"}
        resolved = worker_config(config, role, **(last if pool.group_size > 1 else {}))
        parallel, graphs = resolved.parallel_config, resolved.compilation_config.cudagraph_mode
        assert parallel.world_size_across_dp == pool.ranks * pool.group_size
        print("accepted", role, parallel.all2all_backend, graphs)


if __name__ == "__main__":
    pretend()
    for line in sys.stdin:
        validate(line)
