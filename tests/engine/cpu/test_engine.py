"""tiny-v4 on a real engine. vLLM chooses its platform once per process, so the engine runs in a child."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from engine.models import resolve_model

pytestmark = pytest.mark.slow

# Around the edges of windows and blocks. The indexer leaves keys out only beyond 2,048 tokens.
PROMPT_LENGTHS = [3, 127, 256, 2300]
NEW_TOKENS = 8
ENVIRONMENT = {
    "BATON_PLATFORM": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # as Ray sets it for an actor with no GPU
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def prompts():
    random = np.random.default_rng(0)
    return [random.integers(2, 1024, length).tolist() for length in PROMPT_LENGTHS]


def run_engine():
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    model = resolve_model("tiny-v4")
    llm = LLM(model, kv_cache_memory_bytes=512 << 20, max_logprobs=-1, logprobs_mode="raw_logits")
    config = llm.llm_engine.vllm_config
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def generate(batch, tokens=NEW_TOKENS, cached=False):
        assert cached or llm.reset_prefix_cache()
        sampling = SamplingParams(seed=7, max_tokens=tokens, ignore_eos=True, logprobs=-1)
        outputs = [result.outputs[0] for result in llm.generate(batch, sampling, use_tqdm=False)]
        return [
            (list(out.token_ids), np.array([[row[i].logprob for i in range(1024)] for row in out.logprobs]))
            for out in outputs
        ]

    runs = {"alone": [generate([prompt])[0] for prompt in prompts()], "batched": generate(prompts())}
    runs["cached"] = generate(prompts(), cached=True)
    sequences = [prompt + tokens[:-1] for prompt, (tokens, _) in zip(prompts(), runs["alone"], strict=True)]
    runs["resumed"] = generate(sequences, tokens=1, cached=True)
    scheduler.max_num_scheduled_tokens = 101
    runs["chunked"] = generate(prompts())

    grammar = StructuredOutputsParams(json={"enum": ["é", "naïve"]})
    [reply] = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(structured_outputs=grammar))
    asked = EngineArgs(model, async_scheduling=True).create_engine_config()
    return runs | {
        "sequences": sequences,
        "reply": reply.outputs[0].text,
        "block_tokens": [
            manager.block_size for manager in scheduler.kv_cache_manager.coordinator.single_type_managers
        ],
        "executor": config.parallel_config.distributed_executor_backend,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "async": (config.scheduler_config.async_scheduling, asked.scheduler_config.async_scheduling),
    }


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    report = tmp_path_factory.mktemp("engine") / "report.pickle"
    subprocess.run([sys.executable, "-P", __file__, report], env=os.environ | ENVIRONMENT, check=True)
    return pickle.loads(report.read_bytes())


def test_defaults(engine):
    assert engine["executor"] == "uni"
    assert engine["prefix_caching"]
    assert engine["async"] == (False, True), "off unless asked for"
    assert sorted(engine["block_tokens"]) == [4, 8, 64, 64, 256]


@pytest.mark.parametrize("run", ["batched", "chunked", "cached"])
def test_logits_do_not_depend_on_the_batch(engine, run):
    for (tokens, logits), (tokens_alone, logits_alone) in zip(engine[run], engine["alone"], strict=True):
        np.testing.assert_array_equal(logits, logits_alone)
        assert tokens == tokens_alone


def test_prefilling_the_output_continues_as_decoding_did(engine):
    for (tokens, logits), (decoded, decoded_logits) in zip(engine["resumed"], engine["alone"], strict=True):
        np.testing.assert_array_equal(logits, decoded_logits[-1:])
        assert tokens == decoded[-1:]


def test_logits_are_close_to_transformers(engine):
    """The reference is fp32 with no FP8 cache. Logits spread by 2, and bf16 alone moves them by 0.04."""
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(resolve_model("tiny-v4"), dtype=torch.float32)
    for sequence, (_, logits) in zip(engine["sequences"], engine["alone"], strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([sequence])).logits[0, -NEW_TOKENS:]
        actual = torch.from_numpy(logits)
        assert (actual - expected).abs().mean() < 0.1
        assert torch.cosine_similarity(actual, expected).min() > 0.988


def test_chat_follows_a_grammar(engine):
    assert json.loads(engine["reply"]) in ("é", "naïve")


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(run_engine()))
