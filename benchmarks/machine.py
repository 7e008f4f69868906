"""The hardware and the versions that a run's figures belong to."""

import os
import platform
import subprocess
from importlib import metadata


def facts() -> dict[str, str]:
    versions = ", ".join(f"{name} {_version(name)}" for name in ("baton", "vllm", "torch", "nixl", "ray"))
    return {
        "GPU": _ask_gpu("name,memory.total,driver_version") or "none",
        "cores": str(len(os.sched_getaffinity(0))),
        "versions": f"Python {platform.python_version()}, {versions}",
    }


def gpu_used_gib() -> float | None:
    used_mib = _ask_gpu("memory.used").removesuffix(" MiB")
    return int(used_mib) / 1024 if used_mib.isdecimal() else None


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


def _ask_gpu(fields: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
