"""From the model named in the configuration to one that vLLM can load."""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

from baton.config import TINY_MODEL

# Read rather than imported, so that finding a model that is already built does not load torch.
_RECIPE = Path(__file__).with_name("tiny_v4.py")


def resolve_model(name: str) -> str:
    """A hub id or a folder is returned as it is. The built-in model is built on first use, and cached."""
    if name != TINY_MODEL:
        return name
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "baton"
    folder = cache / f"{TINY_MODEL}-{hashlib.sha256(_RECIPE.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        _build_once(folder)
    return str(folder)


def _build_once(folder: Path) -> None:
    """One process builds while the others wait. The folder appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        from engine import tiny_v4

        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)  # left by a builder that was killed
        draft.mkdir()
        tiny_v4.build(draft)
        draft.rename(folder)
