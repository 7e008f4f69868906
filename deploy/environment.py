"""The environment variables that each of the cluster's processes starts with."""

import ipaddress
import os
from pathlib import Path

from deploy.plan import Node

PLATFORM = "BATON_PLATFORM"
THREADS = "OMP_NUM_THREADS"
# With 1, vLLM's decoder would unpickle what the router and the workers send each other.
NO_PICKLE = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "0"}
_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TILELANG_CACHE_DIR": "tilelang",
    "HUMMING_CACHE_DIR": "humming",
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "DJ_JIT_CACHE_DIR": "deep_jit",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}


def ray_address() -> str | None:
    """The Ray cluster that this process finds itself in. Ray sets the variable for its jobs."""
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else address


def prepare_for_ray(private_token: str | None) -> None:
    """Sets what Ray reads once, on import. A private cluster's processes inherit it."""
    # Under `uv run`, Ray would copy the working directory and build a new environment for the actors.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if private_token:
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0",
            # Despite its name, this is the switch that keeps Ray on loopback, on every system.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            # Other users of the machine can reach loopback, and Ray runs any code that it is sent.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=private_token,
        )


def node_defaults(node: Node) -> dict[str, str]:
    """For every actor on the node."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": node.address}
    if ipaddress.ip_address(node.address).is_loopback:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"), "lo")
    return defaults


def kernel_caches(folder: Path) -> dict[str, str]:
    return {variable: str(folder / name) for variable, name in _CACHES.items()}


def cpu_worker_defaults(node: Node, ranks_on_node: int) -> dict[str, str]:
    """For a worker on the CPU platform."""
    threads = os.environ.get(THREADS, str(max(node.cores // ranks_on_node, 1)))
    return {**node_defaults(node), PLATFORM: "cpu", THREADS: threads}
