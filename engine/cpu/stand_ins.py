"""Which function stands in for each of vLLM's compiled ops and Triton kernels.

The names and signatures are private to vLLM: `vllm/_cpu_ops.py` has those of the ops. A stand-in takes its
arguments by position, and one that it has no use for starts with an underscore.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch

# These register a fake for each op that exists when they are imported, which plain functions do not allow.
import vllm._cpu_ops
import vllm._custom_ops  # noqa: F401
from vllm.config import VllmConfig
from vllm.model_executor.layers import utils as layer_utils
from vllm.triton_utils.dispatcher import register_kernels

from engine.cpu import (
    attention,
    compressor,
    dense_attention,
    hyper_connections,
    indexer,
    linear,
    metadata,
    moe,
    runner,
    sampling,
)
from engine.cpu.platform import is_deepseek_v4

StandIns = dict[str, Callable[..., object]]


def _skip(*_args: object, **_kwargs: object) -> None:
    """For work whose result no stand-in reads."""


OPS: StandIns = {
    "init_cpu_memory_env": _skip,
    "gather_block_table_cpu": runner.gather_block_table,
    "compute_slot_mapping_cpu": runner.map_slots,
    "prepare_prefill_inputs_cpu": runner.load_prompt_tokens,
    "prepare_pos_seq_lens_cpu": runner.set_positions,
    "combine_sampled_and_draft_tokens_cpu": runner.load_sampled_tokens,
    "post_update_cpu": runner.record_step,
    "get_prompt_logprobs_token_ids_cpu": runner.next_prompt_tokens,
    "gumbel_sample_cpu": sampling.sample,
    "apply_logit_bias_cpu": sampling.constrain_logits,
    "get_scheduler_metadata": _skip,
    "cpu_attn_reshape_and_cache": dense_attention.store,
    "cpu_attention_with_kv_cache": dense_attention.attend,
    "fused_qnorm_rope_kv_insert_cpu": attention.prepare_query_and_store_key,
    "flash_mla_with_kvcache_cpu": attention.attend,
    "inverse_gptj_rope_o_proj_cpu": attention.unrotate_output,
    "convert_weight_packed": linear.pack_weight,
    "bmm_cpu": linear.grouped,
    "save_partial_states_cpu": compressor.save_state,
    "compress_norm_rope_store_cpu": compressor.compress_for_attention,
    "compress_norm_rope_store_indexer_cpu": compressor.compress_for_indexer,
    "fused_indexer_q_rope_quant_cpu": indexer.prepare_query,
    "fp8_paged_mqa_logits_cpu": indexer.score,
    "topk_transform_512_cpu": indexer.select,
    "hc_pre_fused_cpu": hyper_connections.before_layer,
    "hc_post_fused_cpu": hyper_connections.after_layer,
    "hc_head_fused_cpu": hyper_connections.before_head,
    "hash_topk_cpu": moe.route_by_token,
    "biased_topk_cpu": moe.route_by_score,
    "prepack_moe_weight": moe.pack_weight,
}

# Named relative to `vllm.v1.attention`.
V4_KERNELS: StandIns = {
    "ops.metadata._token_request_mapping_kernel": metadata.map_tokens_to_requests,
    "backends.mla.compressor_utils.CompressedSlotMappingKernel.kernel": metadata.map_compressed_slots,
    "backends.mla.indexer.BuildPrefillChunkMetadataKernel.kernel": metadata.bound_indexer_keys,
    "backends.mla.sparse_swa.ComputeSWAIndicesAndLensKernel.kernel": _skip,
    "backends.mla.sparse_swa.ComputePrefillMetadataKernel.kernel": _skip,
}


def install(config: VllmConfig) -> None:
    """Set this process up for the configured model. In eager mode an op needs no schema, only a name."""
    swiglu_limit = getattr(config.model_config.hf_config, "swiglu_limit", None)
    is_sharded = config.parallel_config.enable_expert_parallel
    ops = OPS | {"cpu_fused_moe": partial(moe.run_experts, swiglu_limit=swiglu_limit, is_sharded=is_sharded)}
    for name, stand_in in ops.items():
        setattr(torch.ops._C, name, stand_in)
    # Where the processor has bf16 instructions, vLLM would repack the weights for a compiled GEMM.
    layer_utils.check_cpu_sgl_kernel = lambda *_: False
    if is_deepseek_v4(config):
        layer_utils.cpu_unquantized_gemm = linear.exact
        # vLLM looks for the kernels in every loaded module, and so touches deprecated names in torch.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            register_kernels({f"vllm.v1.attention.{name}": kernel for name, kernel in V4_KERNELS.items()})
