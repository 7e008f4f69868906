"""Which GPU a pool runs on."""

import re
from contextlib import suppress
from typing import NamedTuple

import pynvml
from pydantic import TypeAdapter

from baton.settings import Size
from deploy.errors import DeployError

# As `nvidia-smi` reports them.
MEBIBYTES = {"H100": 81_559, "H800": 81_559, "H200": 143_771, "B200": 183_359}


class Gpu(NamedTuple):
    name: str
    memory_bytes: int


def named(text: str) -> Gpu:
    """From a model's name, or a size."""
    if (name := text.upper()) in MEBIBYTES:
        return Gpu(name, MEBIBYTES[name] << 20)
    if re.match(r"AMD|MI\d", name):
        raise DeployError(f"{text!r:.60}: ROCm is not supported; Baton needs NVIDIA Hopper or Blackwell")
    with suppress(ValueError):
        if (size := TypeAdapter(Size).validate_python(text)) >= 1 << 30:
            return Gpu(f"GPU of {text}", size)
    raise DeployError(
        f"the GPU {text!r:.60} is not one of {', '.join(MEBIBYTES)}; give its memory, such as 96GiB"
    )


def local() -> Gpu | None:
    """This machine's first."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        return Gpu(pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetMemoryInfo(card).total)
    return None
