# DeepSeek-V4-Pro on 2 x 8 B200, with DeepEP.
# UNTRIED on this hardware: it passes `baton check` and vLLM's own validation. Run `baton doctor` once it is up.
model: deepseek-ai/DeepSeek-V4-Pro
prefill:
  replicas: 1
  gpu: B200
  engine: {data_parallel_size: 8, kv_cache_dtype: fp8}
decode:
  replicas: 1
  gpu: B200
  engine: {data_parallel_size: 8, kv_cache_dtype: fp8, max_num_seqs: 128}
store: {bytes: 512GiB}
