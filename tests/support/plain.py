"""One plain vLLM engine with no connector: the measure of what Baton must answer."""

import numpy as np
from running import LOGITS, Answer


class PlainEngine:
    def __init__(self):
        from vllm import LLM

        from engine.models import resolve_model

        self.llm = LLM(
            resolve_model("tiny-v4"),
            max_model_len=4096,
            max_num_batched_tokens=300,  # Not the cluster's, so that chunks end elsewhere.
            max_num_seqs=16,
            kv_cache_memory_bytes=256 << 20,
            enable_prefix_caching=False,
            **LOGITS,
        )
        self._known = {}

    def outputs(self, prompts, samplings):
        from vllm import SamplingParams

        return self.llm.generate(prompts, [SamplingParams(**one) for one in samplings], use_tqdm=False)

    def answers(self, jobs):
        new = [one for one in jobs if repr(one) not in self._known]
        prompts = [{"prompt_token_ids": tokens} for tokens, _ in new]
        samplings = [{**sampling, "logprobs": -1, "detokenize": False} for _, sampling in new]
        for one, output in zip(new, self.outputs(prompts, samplings) if new else [], strict=True):
            (choice,) = output.outputs
            logits = [[row[token].logprob for token in range(len(row))] for row in choice.logprobs]
            self._known[repr(one)] = Answer(list(choice.token_ids), np.array(logits, dtype=np.float32))
        return [self._known[repr(one)] for one in jobs]
