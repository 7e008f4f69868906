# Baton, Ray and DeepEP, for every node. UNTRIED: this image has not been built.
#   docker build -f deploy/Dockerfile -t baton .
# Kernels compile as an engine starts, so the image keeps CUDA's compiler.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      ca-certificates curl git ibverbs-providers libibverbs-dev libnuma-dev librdmacm1 pipx wget xz-utils \
 && rm -rf /var/lib/apt/lists/* \
 && pipx install uv==0.14.1
ENV VIRTUAL_ENV=/opt/baton PATH=/opt/baton/bin:/root/.local/bin:$PATH \
    UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1

COPY pyproject.toml /src/
RUN uv venv --python 3.14 --seed $VIRTUAL_ENV && uv pip install --requirements /src/pyproject.toml

# vLLM's own script builds the DeepEP that its release was tested with.
ARG VLLM=v0.36.0
ARG TORCH_CUDA_ARCH_LIST="9.0a 10.0a"
RUN git clone --depth 1 --branch $VLLM https://github.com/vllm-project/vllm /tmp/vllm \
 && bash /tmp/vllm/tools/ep_kernels/install_python_libraries.sh --workspace /tmp/kernels --mode wheel \
 && uv pip install --no-deps /tmp/kernels/dist/*.whl \
 && rm -rf /tmp/vllm /tmp/kernels

COPY . /src
RUN uv pip install --no-deps /src
