"""From the model named in the configuration to one that vLLM can load."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from baton.config import TINY_MODEL

# Read rather than imported, so that finding a model that is already built does not load torch.
_RECIPE = Path(__file__).with_name("tiny_v4.py")
_BESIDE_THE_WEIGHTS = ("tokenizer*", "generation_config.json", "chat_template.*")
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}

Settings = dict[str, Any]


def resolve_model(name: str, layers: int | None = None) -> str:
    """A hub id or a folder is returned as it is. Others are built on first use, and cached.

    With `layers`, the folder has no weights.
    """
    if layers:
        text = json.dumps(cut(read_settings(name), layers))
        return _cached(f"{layers}-layers", f"{name}{text}".encode(), lambda to: _build_cut(name, text, to))
    return _cached(TINY_MODEL, _RECIPE.read_bytes(), _build_tiny) if name == TINY_MODEL else name


def read_settings(name: str, revision: str | None = None) -> Settings:
    """The model's `config.json`. Raises `OSError` or `ValueError`."""
    if not (path := Path(resolve_model(name), "config.json")).parent.is_dir():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(name, path.name, revision=revision))
    if not isinstance(settings := json.loads(path.read_bytes()), dict):
        raise ValueError(f"{path} is not a JSON object")
    return settings


def compress_ratios(settings: Settings) -> list[int]:
    """For each of V4's layers, how many tokens make one compressed entry. 0 if it has only its window."""
    kinds = settings.get("layer_types")
    ratios = [_RATIOS[kind] for kind in kinds] if kinds else settings["compress_ratios"]
    return ratios[: settings["num_hidden_layers"]]


def cut(settings: Settings, layers: int) -> Settings:
    """V4 at a smaller depth. Leading layers are passed over where the others would lack a kind of cache."""
    if settings.get("model_type") != "deepseek_v4":
        raise ValueError(f"layers needs a DeepSeek-V4 model, not {settings.get('model_type')}")
    ratios = compress_ratios(settings)
    if layers > len(ratios):
        raise ValueError(f"layers is {layers}, but the model has {len(ratios)}")
    runs = [ratios[start : start + layers] for start in range(len(ratios) - layers + 1)]
    kept = max(runs, key=lambda run: (4 in run, 128 in run))
    hashed = settings.get("mlp_layer_types", []).count("hash_moe") or settings.get("num_hash_layers", 0)
    return {key: value for key, value in settings.items() if not key.endswith("layer_types")} | {
        "num_hidden_layers": layers,
        "compress_ratios": kept + [0] * settings.get("num_nextn_predict_layers", 0),
        "num_hash_layers": min(hashed, layers - 1),
    }


def _build_tiny(folder: Path) -> None:
    from engine import tiny_v4

    tiny_v4.build(folder)


def _build_cut(name: str, settings: str, folder: Path) -> None:
    if not (whole := Path(resolve_model(name))).is_dir():
        from huggingface_hub import snapshot_download

        whole = Path(snapshot_download(name, allow_patterns=list(_BESIDE_THE_WEIGHTS)))
    for pattern in _BESIDE_THE_WEIGHTS:
        for file in filter(Path.is_file, whole.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(settings)


def _cached(name: str, recipe: bytes, build: Callable[[Path], None]) -> str:
    """One process builds while the others wait. The folder appears whole or not at all."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "baton"
    folder = cache / f"{name}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                draft = folder.with_suffix(".draft")
                shutil.rmtree(draft, ignore_errors=True)  # left by a builder that was killed
                draft.mkdir()
                build(draft)
                draft.rename(folder)
    return str(folder)
