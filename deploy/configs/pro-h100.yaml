# DeepSeek-V4-Pro on 8 x 8 H100, with DeepEP.
# UNTRIED on this hardware: it passes `baton check` and vLLM's own validation. Run `baton doctor` once it is up.
model: deepseek-ai/DeepSeek-V4-Pro
prefill:
  replicas: 1
  gpu: H100
  engine: {data_parallel_size: 32, kv_cache_dtype: fp8, max_num_batched_tokens: 4096}
decode:
  replicas: 1
  gpu: H100
  engine: {data_parallel_size: 32, kv_cache_dtype: fp8, max_num_seqs: 128}
store: {bytes: 256GiB}
