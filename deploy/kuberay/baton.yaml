# Baton's own file. It goes into the Secret `baton`, beside keys.yaml; docs/deploying.md has the commands.
model: deepseek-ai/DeepSeek-V4-Flash
kernel_cache: /cache/kernels
log_format: json
prefill:
  gpu: H200
  node_labels: {pool: prefill}
  engine: {data_parallel_size: 8, kv_cache_dtype: fp8}
decode:
  gpu: H200
  node_labels: {pool: decode}
  engine: {data_parallel_size: 8, kv_cache_dtype: fp8, max_num_seqs: 128}
store: {bytes: 512GiB}
router: {replicas: 2, share_ports: true, host: 0.0.0.0, node_labels: {pool: router}}
access: {keys_file: keys.yaml}
redis: {url: "redis://:PASSWORD@baton-redis:6379/1"}
