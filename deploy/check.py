"""Whether a configuration can work, and how much it holds. Loads no weights, and does not import vLLM."""

import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from baton.config import Config, Role
from deploy.gpus import Gpu
from deploy.sizing import BLOCK_TOKENS, GIB, Sizing
from engine.defaults import engine_arguments, unknown_arguments
from engine.models import Settings, cut, read_settings

TYPICAL_TOKENS = 8192
GPUS_A_NODE, MOST_GPUS = 8, 128
UTILIZATION = 0.92  # vLLM's
# Resident memory of an engine's rank, beside any pool.
PROCESS_BYTES = {"cpu": 1.2 * GIB, "gpu": 6 * GIB}
# Arguments on which a cache's bytes or an answer depend. Workers compare the resolved values as they start.
_SHARED = ("revision", "dtype", "quantization", "hf_overrides", "block_size", "logprobs_mode", "max_logprobs")
_PACKAGES = {"deepep": ("deep_ep", "DeepEP"), "mooncake": ("mooncake", "Mooncake")}


@dataclass
class Verdict:
    # By pool, figures by name.
    figures: dict[str, dict[str, str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    # Why there are no figures.
    unread: str = ""


def check(config: Config, gpus: Mapping[Role, Gpu | None], cpu: bool) -> Verdict:
    """A pool whose GPU is unknown gets no figures."""
    verdict = Verdict(problems=list(_unlike_pools(config)))
    engines = {role: engine_arguments(config, role, cpu) for role in config.pools}
    for role, pool in config.pools.items():
        verdict.problems += unknown_arguments(role, pool.engine)
        verdict.problems += (f"{role}.engine.{problem}" for problem in _missing_parts(engines[role], cpu))
    try:
        model = read_settings(config.model, config.decode.engine.get("revision"))
    except (OSError, ValueError) as error:
        verdict.unread = f"model: cannot read the config.json of {config.model!r:.200}: {error}"
        return verdict
    try:
        model = cut(model, config.layers) if config.layers else model
        for role, pool in config.pools.items() if model.get("model_type") == "deepseek_v4" else ():
            engine: Settings = {"async_scheduling": not cpu} | engines[role]
            sizing = Sizing(model | (engine.get("hf_overrides") or {}), role, engine, pool.draft_tokens)
            if wrong := list(_wrong_layout(sizing, cpu)):
                verdict.problems += wrong
            elif cpu or gpus.get(role):
                _size(config, sizing, None if cpu else gpus[role], verdict)
    except ValueError as error:
        verdict.problems.append(str(error))
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        verdict.unread = f"model: cannot size it, from its config.json and the engine's arguments: {error!r}"
    return verdict


def _unlike_pools(config: Config) -> Iterator[str]:
    prefill, decode = config.prefill.engine, config.decode.engine
    for key in _SHARED:
        ours, theirs = prefill.get(key), decode.get(key)
        if ours != theirs and not any(value in (None, "auto") for value in (ours, theirs)):
            yield f"prefill and decode differ in {key}: {ours!r:.60} and {theirs!r:.60}; give both the same"


def _missing_parts(engine: Settings, cpu: bool) -> Iterator[str]:
    if cpu:
        for key in filter(engine.get, ("speculative_config", "enable_eplb", "enable_dbo")):
            yield f"{key} needs GPUs; the CPU platform cannot run it"
        return
    backend = str(engine.get("all2all_backend"))
    module, name = _PACKAGES.get(backend.partition("_")[0], ("", ""))
    if module and not importlib.util.find_spec(module):
        yield (
            f"all2all_backend is {backend}, but {name} is not installed;"
            " use the image from deploy/Dockerfile, or the slower allgather_reducescatter"
        )


def _wrong_layout(sizing: Sizing, cpu: bool) -> Iterator[str]:
    model, engine, role = sizing.model, sizing.engine, sizing.role
    ranks, groups = engine.get("tensor_parallel_size", 1), model["o_groups"]
    if groups % ranks:
        yield f"{role}.engine.tensor_parallel_size is {ranks}, but must divide the model's o_groups, {groups}"
    if cpu and "quantization_config" in model:
        yield f"{role}: the CPU platform cannot run quantized weights; to plan for GPUs, name one with `gpu`"
    if sizing.draft_tokens and not model.get("num_nextn_predict_layers") and not cpu:
        yield f"{role}.engine.speculative_config needs an MTP layer, and this model has none"


def _size(config: Config, sizing: Sizing, gpu: Gpu | None, verdict: Verdict) -> None:
    role, pool, engine = sizing.role, config.pools[sizing.role], sizing.engine
    cache_bytes = _cache_bytes(sizing, gpu)
    figures = verdict.figures[role] = {"layout": _describe(sizing)}
    host_bytes = PROCESS_BYTES["gpu"] if gpu else PROCESS_BYTES["cpu"] + sizing.weights_bytes + cache_bytes
    if gpu:
        figures["GPUs"] = f"{pool.replicas} x {pool.group_size * pool.gpus:g} {gpu.name}"
        parts = {
            "weights": sizing.weights_bytes,
            "scratch": sizing.scratch_bytes,
            "cache": max(cache_bytes, 0),
        }
        figures |= {f"{name} a GPU": _gib(size) for name, size in parts.items()}
        figures["in all"] = f"{_gib(sum(parts.values()))} of {_gib(gpu.memory_bytes)}"
    else:
        figures["cache a rank"] = _gib(cache_bytes)
    figures["host memory"] = f"{_gib(host_bytes)} a rank, and {_gib(config.store.bytes)} a node"
    if problem := _shortfall(sizing, gpu):
        verdict.problems.append(f"{role}: {problem}")
        if gpu:
            verdict.problems[-1] += f"\n{_smallest(config, sizing, gpu)}"
        return
    blocks = sizing.free_blocks(cache_bytes)
    longest = min((blocks - sizing.request_blocks(0)) * BLOCK_TOKENS, sizing.context_tokens)
    typical = min(TYPICAL_TOKENS, longest)
    streams = min(blocks // (sizing.request_blocks(typical) + 1) or 1, engine["max_num_seqs"])
    figures["longest request"] = f"{longest:,} tokens"
    figures["streams that fit"] = f"{streams * pool.replicas * pool.group_size:,} of {typical:,} tokens"


def _cache_bytes(sizing: Sizing, gpu: Gpu | None) -> int:
    if (given := sizing.engine["kv_cache_memory_bytes"]) or not gpu:
        return int(given)
    return round(_budget(sizing, gpu) - sizing.weights_bytes - sizing.scratch_bytes)


def _shortfall(sizing: Sizing, gpu: Gpu | None) -> str | None:
    cache_bytes, tokens = _cache_bytes(sizing, gpu), sizing.stated_tokens or BLOCK_TOKENS
    least_bytes, is_given = sizing.pool_bytes(tokens), sizing.engine["kv_cache_memory_bytes"]
    if is_given and cache_bytes < least_bytes:
        return (
            f"pool_bytes is {cache_bytes >> 20:,} MiB, but one request of {tokens:,} tokens needs"
            f" {(least_bytes >> 20) + 1:,} MiB; raise it, or lower max_model_len or max_num_batched_tokens"
        )
    if not gpu:
        return None
    usable, wanted = (gpu.memory_bytes, cache_bytes) if is_given else (_budget(sizing, gpu), least_bytes)
    if sizing.weights_bytes + sizing.scratch_bytes + wanted <= usable:
        return None
    return (
        f"{_describe(sizing)} does not fit: each {gpu.name} has {_gib(usable)} to use, and needs"
        f" {_gib(sizing.weights_bytes)} for weights, {_gib(sizing.scratch_bytes)} for scratch and"
        f" {_gib(wanted)} for {'pool_bytes' if is_given else 'the least cache'}"
    )


def _budget(sizing: Sizing, gpu: Gpu) -> float:
    return gpu.memory_bytes * sizing.engine.get("gpu_memory_utilization", UTILIZATION)


def _smallest(config: Config, sizing: Sizing, gpu: Gpu) -> str:
    """Of layouts with equally many GPUs, the one with the fewest copies of each request's cache."""
    pool, count = config.pools[sizing.role], 1
    while count <= MOST_GPUS:
        for ranks in (size for size in (1, 2, 4, GPUS_A_NODE) if size <= count):
            shape = {"tensor_parallel_size": ranks, "data_parallel_size": count // ranks}
            trial = pool.model_copy(update={"engine": pool.engine | shape, "pool_bytes": None})
            engine = engine_arguments(config.model_copy(update={sizing.role: trial}), sizing.role, cpu=False)
            other = replace(sizing, engine=engine)
            if not any(_wrong_layout(other, cpu=False)) and not _shortfall(other, gpu):
                settings = ", ".join(f"{key}: {value}" for key, value in shape.items())
                cache = _gib(_cache_bytes(other, gpu))
                return (
                    f"The smallest layout that fits is {settings}: {count} GPUs, with {cache} of cache each."
                )
        count *= 2
    return f"No layout of up to {MOST_GPUS} GPUs fits. Lower max_model_len or max_num_batched_tokens."


def _describe(sizing: Sizing) -> str:
    sizes = {
        "DP": sizing.engine.get("data_parallel_size", 1),
        "TP": sizing.engine.get("tensor_parallel_size", 1),
    }
    shape = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one rank"
    return shape + (" + EP" if sizing.engine["enable_expert_parallel"] else "")


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.{1 if size_bytes >= GIB else 2}f} GiB"
