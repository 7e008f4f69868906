"""The engine arguments that suit each role. Imports no vLLM, so that the check can use them too."""

import ast
import difflib
import functools
from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from typing import Any

from baton.config import Config, Role

CPU_POOL_BYTES = 512 << 20
CPU_SEQUENCES, GPU_SEQUENCES = 32, 256
# A V4 prefill holds about 0.4 blocks for each token of a step, so the step must suit the pool.
CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 512, 8192
# Launching a step's kernels one by one can take longer than running them, up to about this size.
PREFILL_GRAPH_TOKENS = [64, 128, *range(256, 2049, 256)]
FIT_THE_POOL = -1
ALL_TO_ALL: dict[Role, str] = {"prefill": "deepep_high_throughput", "decode": "deepep_low_latency"}


def engine_arguments(config: Config, role: Role, cpu: bool) -> dict[str, Any]:
    """The pool's own, over the defaults."""
    pool = config.pools[role]
    arguments: dict[str, Any] = {
        "max_model_len": FIT_THE_POOL,
        "max_num_seqs": CPU_SEQUENCES if cpu else GPU_SEQUENCES,
        "kv_cache_memory_bytes": pool.pool_bytes or (CPU_POOL_BYTES if cpu else None),
        "distributed_executor_backend": "mp" if pool.ranks > 1 else "uni",
        "enable_expert_parallel": pool.group_size > 1,
        **{key: value for key, value in pool.engine.items() if value is not None},
    }
    if config.layers:
        arguments["load_format"] = "dummy"
    if role == "decode":
        # A decoder computes only the next tokens of each request. A larger step would claim window blocks.
        arguments.setdefault("max_num_batched_tokens", arguments["max_num_seqs"] * (1 + pool.draft_tokens))
    else:
        arguments.setdefault("max_num_batched_tokens", CPU_PREFILL_TOKENS if cpu else GPU_PREFILL_TOKENS)
        # Overlapped, a first token would wait for the next step's launch, and twice the windows be held.
        arguments.setdefault("async_scheduling", False)
    if pool.draft_tokens:  # A prefill worker fills the draft layer's cache, and samples just one token.
        skip = {"prefill_skip_draft_verification": role == "prefill"}
        arguments["speculative_config"] = arguments["speculative_config"] | skip
    if cpu:
        return arguments
    arguments.setdefault("enable_extensible_kv_cache", False)
    if pool.group_size > 1 and arguments["enable_expert_parallel"]:
        arguments.setdefault("all2all_backend", ALL_TO_ALL[role])
    arguments.setdefault("compilation_config", _graphs(role, arguments))
    if pool.gpu_share < 1:
        arguments.setdefault("gpu_memory_utilization", 0.9 * pool.gpu_share)
    return arguments


def _graphs(role: Role, arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("all2all_backend") == ALL_TO_ALL["prefill"]:  # Its kernels cannot be captured.
        return {"cudagraph_mode": "NONE"}
    if role == "decode":
        return {"cudagraph_mode": "FULL_DECODE_ONLY"}
    return {"cudagraph_mode": "PIECEWISE", "prefill_cudagraph_capture_token_sizes": PREFILL_GRAPH_TOKENS}


def unknown_arguments(role: Role, keys: Iterable[str]) -> Iterator[str]:
    """A message for each."""
    for key in keys:
        if key not in _known_arguments():
            close = difflib.get_close_matches(key.lower(), _known_arguments(), 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            yield f"{role}.engine.{key[:60]} is not a vLLM engine argument{hint}"


@functools.cache
def _known_arguments() -> list[str]:
    """From vLLM's source, which takes a hundredth of the time of importing it."""
    module = ast.parse(distribution("vllm").locate_file("vllm/engine/arg_utils.py").read_bytes())
    (fields,) = (
        one.body for one in module.body if isinstance(one, ast.ClassDef) and one.name == "EngineArgs"
    )
    return [ast.unparse(field.target) for field in fields if isinstance(field, ast.AnnAssign)]
