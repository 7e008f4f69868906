"""Causal attention for ordinary models, over key and value caches [blocks, heads, tokens, dims]."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, KVCacheLayout


class BlockOutermostBackend(CPUAttentionBackend):
    """Keeps all layers of a block in one byte range, which is what Baton moves."""

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.BLHNC,)


def store(
    keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_options: object
) -> None:
    """Write each token's key and value to its slot. A negative slot is padding."""
    if key_cache.dtype != keys.dtype:
        raise NotImplementedError("the CPU platform keeps an ordinary model's cache in the model's own type")
    tokens = np.flatnonzero(slots.numpy() >= 0)
    block, row = map(torch.from_numpy, np.divmod(slots.numpy()[tokens], key_cache.shape[2]))
    key_cache[block, :, row] = keys[torch.from_numpy(tokens)]
    value_cache[block, :, row] = values[torch.from_numpy(tokens)]


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    out: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    soft_cap: float,
    _schedule: None,
    sinks: Tensor | None,
    *_options: object,
) -> None:
    """Each request's queries attend to its cached tokens, in fp32."""
    if not causal or window > 0 or soft_cap or alibi_slopes is not None or sinks is not None:
        raise NotImplementedError(
            "the CPU platform has only plain causal attention: no window, soft cap, ALiBi or sinks"
        )
    starts, block_tokens = query_starts.tolist(), key_cache.shape[2]
    for index, length in enumerate(seq_lens.tolist()):
        start, end = starts[index], starts[index + 1]
        blocks = block_table[index, : -(-length // block_tokens)]
        keys, values = (
            cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[None, :, :length].float()
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril_(length - (end - start))
        queries = query[None, start:end].transpose(1, 2).float()
        result = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        out[start:end] = result[0].transpose(0, 1)
