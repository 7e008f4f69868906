"""The GPU-free platform: vLLM's own engine and models, with its compiled ops supplied in plain torch.

It runs where `BATON_PLATFORM=cpu` is set, on any host. `platform` settles the configuration, `worker`
installs the table in `stand_ins`, and the other modules hold the stand-ins, one part of the model each.
vLLM imports this module in every process, so it imports nothing heavy.
"""

import os


def register() -> str | None:
    """The `vllm.platform_plugins` entry point. An active plugin outranks vLLM's built-in platforms."""
    if os.environ.get("BATON_PLATFORM") != "cpu":
        return None
    # vLLM takes its Triton paths if it sees a GPU, and also if this variable is empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return "engine.cpu.platform.TorchCpuPlatform"
