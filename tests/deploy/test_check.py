import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from baton.config import Config, load_config
from deploy import gpus
from deploy.check import check
from deploy.cli import app
from deploy.simulator.costs import V4_FLASH
from deploy.sizing import GIB, Sizing
from engine.defaults import engine_arguments
from engine.models import resolve_model

ROOT = Path(__file__).parents[2]
FLASH = json.loads((ROOT / "benchmarks" / "deepseek-v4-flash.json").read_text())
# Where DeepSeek's configuration of V4-Pro differs.
PRO = FLASH | {
    "hidden_size": 7168,
    "index_topk": 1024,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "o_groups": 16,
    "q_lora_rank": 1536,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
}
SHIPPED = [*sorted((ROOT / "deploy" / "configs").glob("*.yaml")), ROOT / "deploy" / "kuberay" / "baton.yaml"]
MTP = {"method": "mtp", "num_speculative_tokens": 1}
GATHER = {"all2all_backend": "allgather_reducescatter"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}
    for name, settings in {"flash": FLASH, "pro": PRO}.items():
        folders[name] = tmp_path_factory.mktemp(name)
        (folders[name] / "config.json").write_text(json.dumps(settings))
    return {name: str(folder) for name, folder in folders.items()}


def on(gpu, **settings):
    config = Config(**settings)
    return check(config, dict.fromkeys(config.pools, gpu and gpus.named(gpu)), cpu=not gpu)


def both(**engine):
    return {"prefill": {"engine": engine}, "decode": {"engine": engine}}


def local(path, models):
    config = load_config(path)
    return config.model_copy(update={"model": models[config.model.rpartition("-")[2].lower()]})


@pytest.mark.parametrize(
    ("role", "batch_tokens", "pool_gib", "used_mib"),
    [("prefill", 8192, 8, 40_480), ("decode", 1024, 2, 31_312)],
)
def test_the_arithmetic_gives_what_a_gpu_has_shown(role, batch_tokens, pool_gib, used_mib):
    engine = {"max_num_batched_tokens": batch_tokens, "max_num_seqs": 64, "max_model_len": 40_000}
    sizing = Sizing(FLASH | {"n_routed_experts": 32}, role, engine)
    used_gib = (sizing.weights_bytes + sizing.scratch_bytes) / GIB + pool_gib
    assert used_gib == pytest.approx(used_mib / 1024, rel=0.02)
    assert sizing.weights_bytes / GIB == pytest.approx(25.8, rel=0.01)
    assert sizing.layout.row_bytes == V4_FLASH.row_bytes
    assert sizing.layout.footprint(2) == V4_FLASH.footprint(2)


@pytest.mark.parametrize(("context", "pools_gib", "used_gib"), [(131_072, 9.5, 45.4), (1_001_000, 17, 55.3)])
def test_it_counts_the_prefill_graphs_and_a_long_contexts_workspace(context, pools_gib, used_gib):
    config, total = Config(model="flash", **both(max_model_len=context, max_num_seqs=64)), 0
    for role, tokens in {"prefill": 8192, "decode": 1024}.items():
        engine = engine_arguments(config, role, cpu=False) | {"max_num_batched_tokens": tokens}
        sizing = Sizing(FLASH | {"n_routed_experts": 8}, role, engine)
        total += sizing.weights_bytes + sizing.scratch_bytes
    assert total / GIB + pools_gib == pytest.approx(used_gib, abs=0.3)


def test_pro_on_two_nodes_of_h100_is_refused_with_a_layout_that_fits(models):
    problems = on("H100", model=models["pro"], **both(tensor_parallel_size=8, **GATHER)).problems
    assert len(problems) == 2 and all("TP 8 does not fit" in problem for problem in problems)
    pools = {}
    for role, problem in zip(("prefill", "decode"), problems, strict=True):
        shape = problem.partition("The smallest layout that fits is ")[2].rpartition(": ")[0]
        pools[role] = {"engine": yaml.safe_load(f"{{{shape}}}") | GATHER}
    assert not on("H100", model=models["pro"], **pools).problems


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_shipped_config_lacks_only_deepep_here(path, models):
    config = local(path, models)
    verdict = check(config, {role: gpus.named(pool.gpu) for role, pool in config.pools.items()}, cpu=False)
    assert [problem for problem in verdict.problems if "DeepEP is not installed" not in problem] == []
    assert {pool["longest request"] for pool in verdict.figures.values()} == {"1,048,576 tokens"}


@pytest.mark.parametrize(
    ("gpu", "settings", "expected"),
    [
        ("B200", both(data_parallel_size=8), "deepep_high_throughput, but DeepEP is not installed"),
        ("B200", both(tensor_parallel_size=16), "must divide the model's o_groups, 8"),
        (
            "B200",
            both(max_num_seq=3),
            "max_num_seq is not a vLLM engine argument; did you mean max_num_seqs?",
        ),
        ("B200", {"prefill": {"pool_bytes": "1GiB"}}, "prefill: pool_bytes is 1,024 MiB, but one request"),
        ("B200", {"decode": {"pool_bytes": "90GiB"}}, "90.0 GiB for pool_bytes"),
        (
            "B200",
            {"prefill": {"engine": {"dtype": "half"}}, "decode": {"engine": {"dtype": "bfloat16"}}},
            "differ in dtype",
        ),
        ("B200", {"layers": 44}, "layers is 44, but the model has 43"),
        (None, {}, "cannot run quantized weights"),
        (None, both(speculative_config=MTP), "speculative_config needs GPUs"),
    ],
)
def test_what_cannot_work_is_named(models, gpu, settings, expected):
    assert any(expected in problem for problem in on(gpu, model=models["flash"], **settings).problems)


def test_the_command_imports_no_engine_and_fails_on_a_problem(models, tmp_path):
    (file := tmp_path / "baton.yaml").write_text(f"model: {models['flash']}\nlayers: 4")
    code = "import sys; sys.modules.update(vllm=None, torch=None); from deploy.cli import app; app()"
    result = subprocess.run(
        [sys.executable, "-c", code, "check", file, "--gpu", "h100"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "streams that fit" in result.stdout, result.stderr
    for gpu, expected in {
        "MI300X": "ROCm is not supported",
        "T4": "give its memory",
        "8GiB": "does not fit",
    }.items():
        result = CliRunner().invoke(app, ["check", str(file), "--gpu", gpu])
        assert result.exit_code == 1 and expected in result.stderr
    file.write_text(f"model: {tmp_path}")
    assert "cannot read the config.json" in CliRunner().invoke(app, ["check", str(file)]).stderr


@pytest.mark.slow
def test_vllm_accepts_every_gpu_layout(models):
    for folder in models.values():
        for file in Path(resolve_model("tiny-v4")).glob("tokenizer*"):
            shutil.copy(file, folder)
    group = {"data_parallel_size": 8}
    configs = [local(path, models) for path in SHIPPED] + [
        Config(model=models["flash"], **settings)
        for settings in (
            both(tensor_parallel_size=8),
            both(tensor_parallel_size=8, enable_expert_parallel=True),
            both(tensor_parallel_size=2, **group),
            both(enable_eplb=True, eplb_config={"num_redundant_experts": 32}, **group),
            both(enable_dbo=True, **group),
            both(speculative_config=MTP, **group),
            {"layers": 4, **both(speculative_config=MTP)},
        )
    ]
    lines = [one.model_dump_json(include={"model", "layers", "prefill", "decode"}) for one in configs]
    script = ROOT / "tests" / "support" / "as_hopper.py"
    result = subprocess.run([sys.executable, script], input="\n".join(lines), capture_output=True, text=True)
    assert result.stdout.count("accepted") == 2 * len(configs), result.stdout[-3000:] + result.stderr[-3000:]
