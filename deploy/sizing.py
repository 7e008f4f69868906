"""What DeepSeek-V4 takes of one GPU, by arithmetic on its `config.json`. Scratch is an estimate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.config import Role
from engine.defaults import FIT_THE_POOL
from engine.models import Settings, compress_ratios
from kvtransfer.layout import Group, Layout, blocks_for

GIB = 1 << 30
BLOCK_TOKENS = 256
# One layer's page in each cache.
_WINDOW_PAGE, _C4_PAGES, _C128_PAGE = 37_440, 37_440 + 8_640, 1_728
_C4_STATE_PAGES, _C128_STATE_PAGE = 32_832 + 8_640, 32_832
# The CUDA context, the libraries' workspaces and the graphs, as seen on an H200.
_FIXED_BYTES = 2.5 * GIB
_NCCL_BYTES = 1.5 * GIB
# A step's activations, for each token and each of the model's hidden dimensions.
_ACTIVATION_BYTES = 100
# The attention's workspaces, for each token of the longest context.
_CONTEXT_BYTES = 1500


@dataclass(frozen=True)
class Sizing:
    """Of one rank. `engine` holds the pool's arguments with their defaults."""

    model: Settings
    role: Role
    engine: Mapping[str, Any]
    draft_tokens: int = 0

    @property
    def weights_bytes(self) -> int:
        model, ranks = self.model, self._ranks
        hidden, heads, ratios = model["hidden_size"], model["num_attention_heads"], self._ratios
        narrow = 1 if "quantization_config" in model else 2
        head, query, output = model["head_dim"], model["q_lora_rank"], model["o_lora_rank"]
        expert = 3 * hidden * model["moe_intermediate_size"]
        indexer = model["index_n_heads"] * (narrow * query * model["index_head_dim"] + 2 * hidden)
        split = heads * head * (query + output) + model["o_groups"] * output * hidden
        split += expert * model["n_shared_experts"]
        streams = model["hc_mult"]
        layer = narrow * (hidden * (query + head) + split / ranks)
        layer += 2 * hidden * model["n_routed_experts"] + 8 * (2 + streams) * streams**2 * hidden
        is_fp4 = narrow == 1 and model.get("expert_dtype", "fp4") == "fp4"
        layer += self._experts / self._all_ranks * expert * (1 / 2 + 1 / 32 if is_fp4 else narrow)
        compressors = ratios.count(4) * (8 * hidden * (head + model["index_head_dim"]) + indexer)
        compressors += ratios.count(128) * 4 * hidden * head
        vocabulary = 4 * model["vocab_size"] * hidden / ranks
        rotations = 8 * model["max_position_embeddings"] * model.get("qk_rope_head_dim", 64)
        return round(len(ratios) * layer + compressors + vocabulary + rotations)

    @property
    def scratch_bytes(self) -> int:
        """All that is neither weights nor cache."""
        hidden, tokens = self.model["hidden_size"], self.engine["max_num_batched_tokens"]
        logits = 16 * self.model["vocab_size"] * self.engine["max_num_seqs"] * (1 + self.draft_tokens)
        total = _FIXED_BYTES + _ACTIVATION_BYTES * hidden * (tokens + self._graph_tokens) + logits
        total += _CONTEXT_BYTES * self.context_tokens
        if self._all_ranks > 1:
            total += _NCCL_BYTES
        if self.engine.get("all2all_backend") == "deepep_low_latency":
            total += 12 * self._experts * tokens * hidden  # Any expert could be sent every token.
        elif group := self.engine.get("data_parallel_size", 1) - 1:
            total += GIB + 4 * hidden * tokens * group
        return round(total)

    @property
    def stated_tokens(self) -> int:
        """0 if `max_model_len` is left to vLLM."""
        tokens = self.engine["max_model_len"]
        return tokens if isinstance(tokens, int) and tokens != FIT_THE_POOL else 0

    @property
    def context_tokens(self) -> int:
        return self.stated_tokens or self.model["max_position_embeddings"]

    @property
    def layout(self) -> Layout:
        """Every block is as large as one of the body. The other caches are split into groups that fit."""
        ratios, window = self._ratios, self.model["sliding_window"] - 1
        row_bytes = ratios.count(4) * _C4_PAGES + ratios.count(128) * _C128_PAGE
        row_bytes = max(row_bytes, _WINDOW_PAGE)
        groups = [Group(BLOCK_TOKENS, 0, row_bytes)]
        for layers, page, block_tokens, reach_tokens in (
            (len(ratios), _WINDOW_PAGE, 64, window),
            (ratios.count(4), _C4_STATE_PAGES, 4, 7),
            (ratios.count(128), _C128_STATE_PAGE, 8, 127),
        ):
            groups += [Group(block_tokens, reach_tokens, row_bytes)] * blocks_for(
                layers, row_bytes // page or 1
            )
        return Layout(row_bytes, tuple(groups))

    def pool_bytes(self, tokens: int) -> int:
        """The least that holds one request."""
        return (self._step_blocks + self.request_blocks(tokens)) * self.layout.row_bytes

    def request_blocks(self, tokens: int) -> int:
        return self.layout.footprint(self._steps, self.draft_tokens).blocks(tokens)

    def free_blocks(self, pool_bytes: int) -> int:
        """For requests."""
        return pool_bytes // self.layout.row_bytes - self._step_blocks

    @property
    def _step_blocks(self) -> int:
        """vLLM's null block, and the windows of a prefill's tokens in flight."""
        tokens = self._steps * self.engine["max_num_batched_tokens"] if self.role == "prefill" else 0
        return 1 + self.layout.scratch_blocks(tokens)

    @property
    def _graph_tokens(self) -> int:
        """Graphs of prefill steps keep their activations apart."""
        graphs = self.engine.get("compilation_config") or {}
        sizes = graphs.get("prefill_cudagraph_capture_token_sizes") or ()
        return max((size for size in sizes if size <= self.engine["max_num_batched_tokens"]), default=0)

    @property
    def _steps(self) -> int:
        return 2 if self.engine.get("async_scheduling", True) else 1

    @property
    def _ratios(self) -> list[int]:
        return compress_ratios(self.model) + [0] * bool(self.draft_tokens)

    @property
    def _ranks(self) -> int:
        return self.engine.get("tensor_parallel_size", 1)

    @property
    def _all_ranks(self) -> int:
        return self._ranks * self.engine.get("data_parallel_size", 1)

    @property
    def _experts(self) -> int:
        balancing = self.engine.get("eplb_config") or {}
        return self.model["n_routed_experts"] + balancing.get("num_redundant_experts", 0)
