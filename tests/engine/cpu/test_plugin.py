import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return entry_points(group="vllm.platform_plugins")["baton_cpu"].load()


def test_inert_without_the_variable(register, monkeypatch):
    monkeypatch.delenv("BATON_PLATFORM", raising=False)
    assert register() is None
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"


def test_hides_the_gpus_when_chosen(register, monkeypatch):
    monkeypatch.setenv("BATON_PLATFORM", "cpu")
    assert register() == "engine.cpu.platform.TorchCpuPlatform"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1"


def test_imports_nothing_heavy():
    check = "import sys, engine.cpu; assert not {'numpy', 'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
