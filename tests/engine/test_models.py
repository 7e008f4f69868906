import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine import models, tiny_v4
from engine.models import resolve_model


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and the builds that a slow stand-in for the recipe has run."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    started = []

    def build(folder):
        started.append(folder)
        time.sleep(0.1)
        (folder / "config.json").touch()

    monkeypatch.setattr(tiny_v4, "build", build)
    return started


def test_other_names_pass_through(builds):
    assert resolve_model("deepseek-ai/DeepSeek-V4-Flash") == "deepseek-ai/DeepSeek-V4-Flash"
    assert not builds


def test_concurrent_callers_share_one_complete_build(builds, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(lambda _: tuple(Path(resolve_model("tiny-v4")).iterdir()), range(4)))
    [(config,)] = seen
    assert config.parent.parent == tmp_path / "baton"
    assert len(builds) == 1


def test_a_failed_build_leaves_nothing_to_be_mistaken_for_the_model(builds, monkeypatch):
    def fail(folder):
        (folder / "half-written").touch()
        raise OSError("disk full")

    with monkeypatch.context() as patch:
        patch.setattr(tiny_v4, "build", fail)
        with pytest.raises(OSError, match="disk full"):
            resolve_model("tiny-v4")
    assert [file.name for file in Path(resolve_model("tiny-v4")).iterdir()] == ["config.json"]


def test_a_changed_recipe_gets_a_new_folder(builds, tmp_path, monkeypatch):
    before = resolve_model("tiny-v4")
    recipe = tmp_path / "recipe.py"
    recipe.write_text("HIDDEN = 256")
    monkeypatch.setattr(models, "_RECIPE", recipe)
    assert resolve_model("tiny-v4") != before


@pytest.mark.parametrize(
    ("layers", "ratios"), [(1, [4]), (2, [4, 128]), (3, [0, 4, 128]), (4, [0, 0, 4, 128])]
)
def test_a_cut_model_keeps_each_kind_of_cache_and_the_draft_layer(layers, ratios):
    flash = json.loads((Path(__file__).parents[2] / "benchmarks" / "deepseek-v4-flash.json").read_text())
    settings = models.cut(flash, layers)
    assert settings["compress_ratios"] == [*ratios, 0] and settings["num_hash_layers"] == layers - 1
