import os

from hypothesis import settings

# Before anything imports vLLM, Ray or NIXL.
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(
    BATON_PLATFORM="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    UCX_NET_DEVICES="lo",
    OMP_NUM_THREADS="1",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
