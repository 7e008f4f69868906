"""The recipe for `tiny-v4`: DeepSeek-V4's architecture at 5 million seeded random weights.

It is narrow and shallow, but its heads, windows and compression ratios are the real ones, so it has the real
model's five cache groups and page formats. vLLM and transformers load the same files. Its text is nonsense.
"""

import itertools
import json
import math
import string
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 1024
HIDDEN = 128
STREAMS = 4
COMPRESS_RATIOS = [0, 4, 128, 4, 128, 4]
HEADS, HEAD_DIMS = 4, 512
INDEXER_HEADS, INDEXER_DIMS = 8, 128
LORA_RANK = 64
OUTPUT_GROUPS = 2
EXPERTS, EXPERTS_PER_TOKEN, EXPERT_HIDDEN = 4, 2, 64
HASH_ROUTED_LAYERS = 2
MAX_POSITIONS = 16384

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
# Single tokens that, unlike BOS and EOS, survive `skip_special_tokens`: the parsers read them in the text.
MARKERS = [
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
    "<｜latest_reminder｜>",
    "<｜deepseek_image｜>",
    *(f"<｜{task}｜>" for task in ("action", "query", "authority", "domain", "title", "read_url")),
]

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": HIDDEN,
    "hc_mult": STREAMS,
    "num_hidden_layers": len(COMPRESS_RATIOS),
    "num_nextn_predict_layers": 0,
    "compress_ratios": COMPRESS_RATIOS,
    "sliding_window": 128,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": HEAD_DIMS,
    "qk_rope_head_dim": 64,
    "q_lora_rank": LORA_RANK,
    "o_lora_rank": LORA_RANK,
    "o_groups": OUTPUT_GROUPS,
    "index_n_heads": INDEXER_HEADS,
    "index_head_dim": INDEXER_DIMS,
    "index_topk": 512,  # the only value that vLLM's CPU model takes
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": EXPERTS_PER_TOKEN,
    "moe_intermediate_size": EXPERT_HIDDEN,
    "num_hash_layers": HASH_ROUTED_LAYERS,
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
    "max_position_embeddings": MAX_POSITIONS,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": MAX_POSITIONS // 16,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}

TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": BOS,
    "eos_token": EOS,
    "pad_token": EOS,
    "model_max_length": MAX_POSITIONS,
    "clean_up_tokenization_spaces": False,
}


def build(folder: Path) -> None:
    """Write the model into an existing folder, with the same bytes every time."""
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG, indent=2))
    _tokenizer().save(str(folder / "tokenizer.json"))
    save_file(_Weights().tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _tokenizer() -> Tokenizer:
    """Byte-level BPE: the added tokens, the 256 bytes, then pairs of letters to fill the vocabulary."""
    singles = [BOS, EOS, *MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    space = "Ġ"
    pairs = itertools.product(space + string.ascii_lowercase + "AIT", string.ascii_lowercase)
    merges = list(itertools.islice(pairs, VOCABULARY - len(singles)))
    vocabulary = {token: index for index, token in enumerate([*singles, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return tokenizer


class _Weights:
    """Random weights under DeepSeek's checkpoint names, scaled so that every part moves the logits."""

    def __init__(self) -> None:
        # The one generator whose stream numpy promises never to change. torch's varies with the processor.
        self._random = np.random.RandomState(0)
        self.tensors = {"embed.weight": self._normal(VOCABULARY, HIDDEN).bfloat16()}
        for layer, ratio in enumerate(COMPRESS_RATIOS):
            for part in ("attn", "ffn"):
                self._norm(f"layers.{layer}.{part}_norm", HIDDEN)
                self._hyper_connection(f"layers.{layer}.hc_{part}", (2 + STREAMS) * STREAMS, scales=3)
            self._attention(f"layers.{layer}.attn", ratio)
            self._experts(f"layers.{layer}.ffn", hash_routed=layer < HASH_ROUTED_LAYERS)
        self._hyper_connection("hc_head", STREAMS, scales=1)
        self._norm("norm", HIDDEN)
        self._linear("head", HIDDEN, VOCABULARY, gain=2)

    def _attention(self, name: str, ratio: int) -> None:
        self._linear(f"{name}.wq_a", HIDDEN, LORA_RANK)
        self._norm(f"{name}.q_norm", LORA_RANK)
        self._linear(f"{name}.wq_b", LORA_RANK, HEADS * HEAD_DIMS)
        self._linear(f"{name}.wkv", HIDDEN, HEAD_DIMS)
        self._norm(f"{name}.kv_norm", HEAD_DIMS)
        self._linear(f"{name}.wo_a", HEADS * HEAD_DIMS // OUTPUT_GROUPS, OUTPUT_GROUPS * LORA_RANK)
        self._linear(f"{name}.wo_b", OUTPUT_GROUPS * LORA_RANK, HIDDEN, gain=3)
        self.tensors[f"{name}.attn_sink"] = self._normal(HEADS)
        if ratio:
            self._compressor(f"{name}.compressor", ratio, HEAD_DIMS)
        if ratio == 4:
            self._compressor(f"{name}.indexer.compressor", ratio, INDEXER_DIMS)
            self._linear(f"{name}.indexer.wq_b", LORA_RANK, INDEXER_HEADS * INDEXER_DIMS)
            self._linear(f"{name}.indexer.weights_proj", HIDDEN, INDEXER_HEADS)

    def _compressor(self, name: str, ratio: int, dims: int) -> None:
        width = 2 * dims if ratio == 4 else dims  # groups of four overlap
        self._linear(f"{name}.wkv", HIDDEN, width)
        self._linear(f"{name}.wgate", HIDDEN, width)
        self._norm(f"{name}.norm", dims)
        self.tensors[f"{name}.ape"] = self._normal(ratio, width, std=0.5)

    def _experts(self, name: str, hash_routed: bool) -> None:
        self._linear(f"{name}.gate", HIDDEN, EXPERTS)
        if hash_routed:
            shuffled = self._normal(VOCABULARY, EXPERTS).argsort(dim=1, stable=True)
            self.tensors[f"{name}.gate.tid2eid"] = shuffled[:, :EXPERTS_PER_TOKEN].contiguous()
        else:
            self.tensors[f"{name}.gate.bias"] = self._normal(EXPERTS, std=0.1)
        for expert in [*(f"experts.{index}" for index in range(EXPERTS)), "shared_experts"]:
            self._linear(f"{name}.{expert}.w1", HIDDEN, EXPERT_HIDDEN)
            self._linear(f"{name}.{expert}.w3", HIDDEN, EXPERT_HIDDEN)
            self._linear(f"{name}.{expert}.w2", EXPERT_HIDDEN, HIDDEN, gain=0.5)

    def _hyper_connection(self, name: str, outputs: int, scales: int) -> None:
        inputs = STREAMS * HIDDEN
        self.tensors[f"{name}_fn"] = self._normal(outputs, inputs, std=1 / math.sqrt(inputs))
        self.tensors[f"{name}_base"] = self._normal(outputs, std=0.1)
        self.tensors[f"{name}_scale"] = torch.full((scales,), 0.5, dtype=torch.float32)

    def _linear(self, name: str, inputs: int, outputs: int, gain: float = 1) -> None:
        self.tensors[f"{name}.weight"] = self._normal(
            outputs, inputs, std=gain / math.sqrt(inputs)
        ).bfloat16()

    def _norm(self, name: str, dims: int) -> None:
        self.tensors[f"{name}.weight"] = (1 + self._normal(dims, std=0.1)).bfloat16()

    def _normal(self, *shape: int, std: float = 1) -> torch.Tensor:
        return torch.from_numpy(self._random.normal(0, std, shape)).float()
