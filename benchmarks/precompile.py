"""Compiles V4-Flash's kernels for every step size of the `gpu` profile, on many cores at once."""

import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from profiles import FLASH_CONFIG, GPU

os.environ["VLLM_DEEP_GEMM_WARMUP"] = "relax"

# Each holds a CUDA context.
PROCESSES = 13
HOPPER_MULTIPROCESSORS = 132
STEP_TOKENS = GPU.roles["prefill"]["max_num_batched_tokens"]
HIDDEN = json.loads(FLASH_CONFIG.read_text())["hidden_size"]
WEIGHTS = ((1536, 4096), (32768, 1024), (4096, 2048), (4096, 4096), (4096, 8192), (8192, 1024))


def _fp8(*shape: int) -> torch.Tensor:
    return torch.zeros(*shape, device="cuda", dtype=torch.uint8).view(torch.float8_e4m3fn)


def _scales(*shape: int) -> torch.Tensor:
    return torch.zeros(*shape, device="cuda")


def _release() -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def output_projection() -> None:
    from vllm.model_executor.warmup.deep_gemm_warmup import _deepgemm_fp8_einsum_warmup as warm

    warm(_fp8(8, 1024, HIDDEN), _scales(8, 8, 32), (1, 128, 128), False, False, STEP_TOKENS)
    _release()


def linear(rows: int, columns: int) -> None:
    from vllm.model_executor.warmup.deep_gemm_warmup import _deepgemm_fp8_gemm_nt_warmup as warm

    warm(_fp8(rows, columns), _scales(rows // 128, columns // 128), STEP_TOKENS)
    _release()


def hyper_connection(width: int, splits: int) -> None:
    from vllm.model_executor.kernels.mhc.tilelang_kernels import _MHC_PRE_BIG_FUSE_TILELANG_KERNEL as KERNEL

    KERNEL.compile(
        KERNEL.CompileKey(HIDDEN, 4, splits, True, width == HIDDEN, 1e-6, 1e-6, 1e-6, 2.0, 20, 1e-6)
    )


def pre_norm(width: int, splits: int) -> None:
    from vllm.model_executor.kernels.mhc.warmup import HC_PRENORM_GEMM_KERNEL as KERNEL

    KERNEL.compile(KERNEL.CompileKey(24, width, splits))


def tasks() -> list[tuple[Callable[..., None], tuple[int, ...]]]:
    """The slowest first."""
    splits = [
        (width, count)
        for width in (4 * HIDDEN, HIDDEN)
        for count in sorted({min(HOPPER_MULTIPROCESSORS // tiles, width // 256) for tiles in range(1, 129)})
    ]
    return [
        (output_projection, ()),
        *((linear, shape) for shape in WEIGHTS),
        *((kernel, split) for kernel in (hyper_connection, pre_norm) for split in splits),
    ]


if __name__ == "__main__":
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(kernel, *arguments) for kernel, arguments in tasks()]:
            job.result()
