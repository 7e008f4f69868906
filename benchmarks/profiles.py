"""The model, engine settings and load sizes of a run. Every system takes its settings from here."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from baton.config import TINY_MODEL, Role
from engine.defaults import PREFILL_GRAPH_TOKENS
from engine.models import resolve_model

MIB, GIB = 1 << 20, 1 << 30
BLOCK_TOKENS = 256
_BATCHES = (1, 16, 64)

# DeepSeek's configuration of V4-Flash, as kept in ai-dynamo/aiconfigurator.
FLASH_CONFIG = Path(__file__).with_name("deepseek-v4-flash.json")


@dataclass(frozen=True)
class Slice:
    """The start of a trace. What it leaves open, the profile says."""

    path: Path
    requests: int | None = None
    rates: tuple[float, ...] = ()


@dataclass(frozen=True)
class Profile:
    name: str
    experts: int | None  # of V4-Flash with dummy weights; None means tiny-v4
    environment: Mapping[str, str]
    engine: Mapping[str, Any]  # vLLM's arguments for every engine
    roles: Mapping[Role | Literal["combined"], Mapping[str, Any]]  # and each one's own
    prefill_pool: int
    decode_pool: int
    store: int
    block_bytes: int
    window_blocks: int  # what a decoding request holds beyond one block for each 256 tokens
    vocabulary: int
    latency_prompts: tuple[int, ...]
    latency_output: int
    repeats: int
    batches: tuple[int, ...]  # whose decode step is timed
    overload: tuple[int, int, int]  # requests, prompt tokens, output tokens
    mixed: tuple[int, int, int]  # prompt tokens, shortest output, longest output
    failover: tuple[int, int]  # requests, prompt tokens
    shared: tuple[int, int, int]  # prompt tokens, those of them that all prompts share, output tokens
    clients: tuple[int, ...]  # how many send such prompts at once
    limits_s: tuple[float, float]  # on the p90 of the second token, and on the worst gap after it
    conversation: tuple[
        int, int, int
    ]  # tokens of the first prompt, of each answer and of each later question
    warm_batch: tuple[int, int]  # requests, and enough output tokens for them to decode together
    rates: tuple[float, ...]  # requests a second at which a trace is replayed
    trace_requests: int
    traces: Sequence[Slice] = ()
    retention_interval: int = 256
    decoders: int = 1  # Baton's

    def engine_arguments(self, role: Role | Literal["combined"]) -> dict[str, Any]:
        return {**self.engine, **self.roles[role]}

    def pool_bytes(self, role: Role) -> int:
        return self.prefill_pool if role == "prefill" else self.decode_pool

    def decode_bytes(self, tokens: int) -> int:
        """About how much of the decode pool a request of this length holds."""
        return (math.ceil(tokens / BLOCK_TOKENS) + self.window_blocks) * self.block_bytes

    def prepare_model(self, scratch: Path) -> str:
        """Returns the model's folder."""
        if self.experts is None:
            return resolve_model(TINY_MODEL)
        folder = scratch / "model"
        folder.mkdir()
        config = json.loads(FLASH_CONFIG.read_text()) | {"n_routed_experts": self.experts}
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)


def _step(tokens: int, graphs: str = "", **more: Any) -> dict[str, Any]:
    if graphs:
        more["compilation_config"] = {
            "cudagraph_mode": graphs,
            "prefill_cudagraph_capture_token_sizes": PREFILL_GRAPH_TOKENS,
            "decode_cudagraph_capture_request_sizes": list(_BATCHES),
        }
    return {"max_num_batched_tokens": tokens, **more}


CPU = Profile(
    name="cpu",
    experts=None,
    environment={"BATON_PLATFORM": "cpu", "OMP_NUM_THREADS": "1"},
    engine={"skip_tokenizer_init": True, "max_model_len": 1024, "max_num_seqs": 16},
    roles={"prefill": _step(512), "decode": _step(64), "combined": _step(512)},
    prefill_pool=512 * MIB,
    decode_pool=24 * MIB,
    store=256 * MIB,
    block_bytes=143_424,
    window_blocks=24,
    vocabulary=1_000,
    latency_prompts=(100, 300, 600),
    latency_output=8,
    repeats=2,
    batches=(2, 4),
    overload=(10, 40, 120),
    mixed=(100, 20, 80),
    failover=(3, 300),
    shared=(860, 774, 20),
    clients=(2, 4),
    limits_s=(20, 10),
    conversation=(300, 230, 20),
    warm_batch=(3, 20),
    rates=(0.5, 2),
    trace_requests=4,
)

GPU = Profile(
    name="gpu",
    experts=32,
    environment={},
    engine={
        "skip_tokenizer_init": True,
        "load_format": "dummy",
        "kv_cache_dtype": "fp8",
        "block_size": BLOCK_TOKENS,
        "max_model_len": 40_000,
        "max_num_seqs": 64,
        "async_scheduling": True,
        # With the pool's size given, this only sets how much of the card must be free when an engine
        # starts. It is low so that the last of four engines passes that check.
        "gpu_memory_utilization": 0.05,
        "kernel_config": {
            "enable_flashinfer_autotune": False,
            "enable_jit_warmup": False,
            "enable_cutedsl_warmup": False,
        },
    },
    roles={
        "prefill": _step(8192, "PIECEWISE", async_scheduling=False),
        "decode": _step(1024, "FULL_DECODE_ONLY"),
        "combined": _step(8192, "FULL_AND_PIECEWISE"),
    },
    prefill_pool=10 * GIB,
    decode_pool=2 * GIB,
    store=8 * GIB,
    block_bytes=1_002_240,
    window_blocks=24,
    vocabulary=100_000,
    latency_prompts=(1_000, 8_000, 32_000),
    latency_output=24,
    repeats=5,
    batches=_BATCHES,
    overload=(60, 8_000, 2_000),
    mixed=(2_000, 250, 2_000),
    failover=(16, 32_000),
    shared=(32_000, 28_800, 1_000),
    clients=(13, 26, 42),
    limits_s=(5, 1),
    conversation=(32_000, 1_000, 200),
    warm_batch=(36, 100),
    rates=(0.5, 1, 2, 4, 8),
    trace_requests=40,
)

# The GPU's loads and numbers of blocks, on CPU engines that sleep instead of computing.
HOLLOW = replace(
    GPU,
    name="hollow",
    experts=None,
    environment={**CPU.environment, "PYTHONPATH": str(Path(__file__).parent)},
    engine={
        **{key: GPU.engine[key] for key in ("skip_tokenizer_init", "max_model_len", "max_num_seqs")},
        "async_scheduling": True,
        "hf_overrides": {"max_position_embeddings": 1 << 20},
        "worker_extension_cls": "hollow.Extension",
    },
    roles={
        role: {key: value for key, value in own.items() if key != "compilation_config"}
        for role, own in GPU.roles.items()
    },
    **{
        place: getattr(GPU, place) // GPU.block_bytes * CPU.block_bytes
        for place in ("prefill_pool", "decode_pool", "store")
    },
    block_bytes=CPU.block_bytes,
    vocabulary=CPU.vocabulary,
)

PROFILES = {profile.name: profile for profile in (CPU, GPU, HOLLOW)}
