import os
from pathlib import Path

import pytest

from deploy.errors import DeployError
from deploy.folder import Folder, cluster_name


def test_a_cluster_is_named_by_its_files_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cluster_name(Path("a.yaml")) == cluster_name(tmp_path / "sub" / ".." / "a.yaml")
    assert len({cluster_name(path) for path in (Path("a.yaml"), Path("b.yaml"), None)}) == 3


def test_no_token_is_written_where_others_can_enter(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (root := tmp_path / f"baton-{os.getuid()}").mkdir()
    root.chmod(0o755)
    with pytest.raises(DeployError, match="only you can enter"):
        Folder.claim("a")
    assert not list(root.iterdir())
