import re

import pytest
from typer.testing import CliRunner

from deploy.cli import app
from kvtransfer.shelf import Shelf


@pytest.fixture
def baton(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace").write_text('{"timestamp": 0, "input_length": 3000, "output_length": 20}\n' * 9)
    (tmp_path / "small.yaml").write_text("decode: {pool_bytes: 50MB}\nrouter: {max_queued_requests: 2}")
    (tmp_path / "bad.yaml").write_text("decode: {engine: {max_num_seqs: many}}")
    return lambda line: CliRunner().invoke(app, ["simulate", *line.split()])


def test_seeds(baton):
    assert "Seeds 7 to 11 passed every check" in baton("--seed 7 --seeds 5").stdout


def test_a_failing_seed_says_how_to_replay_it_and_the_replay_shows_where(baton, monkeypatch):
    monkeypatch.setattr(Shelf, "release", lambda *_: None)
    failure = baton("")
    replay = baton(re.search("Replay it: baton simulate (.*)", failure.stderr)[1])
    assert failure.exit_code == replay.exit_code == 1
    assert replay.stderr.startswith("Traceback") and replay.stderr.endswith(failure.stderr)


def test_a_trace_on_a_configured_cluster(baton):
    output = baton("trace --config small.yaml --decode 3").stdout
    assert "Simulated on 1 P and 3 D" in output
    assert re.search(r"finished +5\n +refused by a full queue +4\n", output)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent", "absent: No such file"),
        ("trace --seed 0", "not both"),
        ("--decode 2", "need a trace"),
        ("trace --speed nan", "--speed must be"),
        ("trace --config bad.yaml", "decode.engine.max_num_seqs should be an integer"),
    ],
)
def test_mistakes(baton, line, message):
    result = baton(line)
    assert result.exit_code == 1 and message in result.stderr
