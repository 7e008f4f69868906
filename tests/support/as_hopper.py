"""Has vLLM resolve and validate both pools of each configuration on stdin, as if on a node of 8 H200."""

import os
import sys

os.environ.pop("BATON_PLATFORM", None)
os.environ["HF_HUB_OFFLINE"] = "1"

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


def answer(name, value):
    setattr(NonNvmlCudaPlatform, name, classmethod(lambda *_, **__: value))


answer("get_device_capability", DeviceCapability(9, 0))
answer("get_device_name", "NVIDIA H200")
answer("get_device_total_memory", 143_771 << 20)
answer("device_count", 8)
vllm.platforms.current_platform = NonNvmlCudaPlatform()

from baton.config import Config  # noqa: E402
from engine.arguments import worker_config  # noqa: E402

for line in sys.stdin:
    config = Config.model_validate_json(line)
    for role, pool in config.pools.items():
        last = {"data_parallel_rank": pool.group_size - 1, "data_parallel_address": "127.0.0.1"}
        resolved = worker_config(config, role, **(last if pool.group_size > 1 else {}))
        assert resolved.parallel_config.world_size_across_dp == pool.ranks * pool.group_size
        print(
            "accepted",
            role,
            resolved.parallel_config.all2all_backend,
            resolved.compilation_config.cudagraph_mode,
        )
