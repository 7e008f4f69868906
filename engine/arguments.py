"""From Baton's configuration to vLLM's."""

import dataclasses
import difflib
import json
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_config
from vllm.usage.usage_lib import UsageContext

from baton.config import Config, PoolConfig, Role
from engine.models import resolve_model

CPU_POOL_BYTES = 512 << 20
CPU_SEQUENCES, GPU_SEQUENCES = 32, 256
# A V4 prefill holds about 0.4 blocks for each token of a step, so the step must suit the pool.
CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 512, 8192
FIT_THE_POOL = -1


def worker_config(config: Config, role: Role) -> VllmConfig:
    pool: PoolConfig = getattr(config, role)
    cpu = current_platform.is_cpu()
    arguments: dict[str, Any] = {
        "max_model_len": FIT_THE_POOL,
        "max_num_seqs": CPU_SEQUENCES if cpu else GPU_SEQUENCES,
        "kv_cache_memory_bytes": pool.pool_bytes or (CPU_POOL_BYTES if cpu else None),
        "distributed_executor_backend": "mp" if pool.engine.get("tensor_parallel_size", 1) != 1 else "uni",
        "kv_transfer_config": KVTransferConfig(
            kv_connector="BatonConnector", kv_connector_module_path="engine.connector", kv_role="kv_both"
        ),
        **pool.engine,
    }
    if role == "decode":
        # A decoder computes one token for each request. A larger step would only claim window blocks.
        arguments.setdefault("max_num_batched_tokens", arguments["max_num_seqs"])
    else:
        arguments.setdefault("max_num_batched_tokens", CPU_PREFILL_TOKENS if cpu else GPU_PREFILL_TOKENS)
    if not cpu:
        arguments.setdefault("enable_extensible_kv_cache", False)
        arguments.setdefault("compilation_config", {"cudagraph_mode": "FULL_DECODE_ONLY"})
        if pool.gpu_share < 1:
            arguments.setdefault("gpu_memory_utilization", 0.9 * pool.gpu_share)
    vllm_config = _engine_args(config, role, arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    vllm_config.parallel_config.reconfigure_for_independent_dp_rank()
    return vllm_config


def frontend_config(config: Config) -> VllmConfig:
    """Enough to render prompts and check requests, in a process without a device."""
    arguments = _engine_args(config, "decode", dict(config.decode.engine))
    model_config = arguments.create_model_config()
    model_config.quantization = None  # No kernel runs here, so none has to support it.
    arguments._set_default_reasoning_config_args()
    return VllmConfig(
        model_config=model_config,
        structured_outputs_config=arguments.create_structured_outputs_config(),
        reasoning_config=arguments.reasoning_config,
    )


def fingerprint(config: Config, vllm_config: VllmConfig) -> dict[str, str]:
    """The settings on which a cache's bytes or a request's answer depend, by name."""
    model = vllm_config.model_config
    fields = {
        "model": config.model,
        "revision": model.revision,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "dummy weights' seed": model.seed if vllm_config.load_config.load_format == "dummy" else None,
        "logprobs_mode": model.logprobs_mode,
        "max_logprobs": model.max_logprobs,
        "skip_tokenizer_init": model.skip_tokenizer_init,
        "reasoning_parser": vllm_config.structured_outputs_config.reasoning_parser,
        **{f"config.{key}": value for key, value in model.hf_config.to_dict().items() if key[0] != "_"},
    }
    return {key: json.dumps(value, sort_keys=True, default=str) for key, value in fields.items()}


def _engine_args(config: Config, role: Role, arguments: dict[str, Any]) -> EngineArgs:
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for key in arguments.keys() - known:
        hint = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(key, known, 1))
        raise ValueError(f"{role}.engine.{key} is not a vLLM engine argument{hint}")
    args = EngineArgs(**{"served_model_name": config.model, **arguments}, model=resolve_model(config.model))
    if "reasoning_parser" not in arguments and not args.skip_tokenizer_init:
        model = get_config(args.hf_config_path or args.model, args.trust_remote_code, args.revision)
        if model.model_type == "deepseek_v4":  # A grammar must wait for the end of its reasoning.
            args.reasoning_parser = "deepseek_v4"
    return args
