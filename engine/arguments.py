"""From Baton's configuration to vLLM's."""

import json
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_config
from vllm.usage.usage_lib import UsageContext

from baton.config import Config, Role
from engine.defaults import engine_arguments, unknown_arguments
from engine.models import resolve_model


def worker_config(config: Config, role: Role, **more: Any) -> VllmConfig:
    connector = KVTransferConfig(
        kv_connector="BatonConnector", kv_connector_module_path="engine.connector", kv_role="kv_both"
    )
    arguments = engine_arguments(config, role, current_platform.is_cpu())
    args = _engine_args(config, role, {**arguments, **more, "kv_transfer_config": connector})
    vllm_config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if config.pools[role].group_size == 1:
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
        "num_speculative_tokens": vllm_config.num_speculative_tokens,
        "logprobs_mode": model.logprobs_mode,
        "max_logprobs": model.max_logprobs,
        "skip_tokenizer_init": model.skip_tokenizer_init,
        "reasoning_parser": vllm_config.structured_outputs_config.reasoning_parser,
        **{f"config.{key}": value for key, value in model.hf_config.to_dict().items() if key[0] != "_"},
    }
    return {key: json.dumps(value, sort_keys=True, default=str) for key, value in fields.items()}


def _engine_args(config: Config, role: Role, arguments: dict[str, Any]) -> EngineArgs:
    for problem in unknown_arguments(role, arguments):
        raise ValueError(problem)
    folder = resolve_model(config.model, config.layers)
    args = EngineArgs(**{"served_model_name": config.model, **arguments}, model=folder)
    if "reasoning_parser" not in arguments and not args.skip_tokenizer_init:
        model = get_config(args.hf_config_path or args.model, args.trust_remote_code, args.revision)
        if model.model_type == "deepseek_v4":  # A grammar must wait for the end of its reasoning.
            args.reasoning_parser = "deepseek_v4"
    return args
