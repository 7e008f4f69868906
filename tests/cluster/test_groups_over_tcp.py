"""DP + EP prefills, DP x TP + EP decodes, and UCX has nothing but TCP."""

import pytest
from running import running

from deploy import doctor

pytestmark = pytest.mark.slow


def pool(**sizes):
    engine = {"max_model_len": 2048, "dp_sync_interval": 4, **sizes}
    return {"pool_bytes": "128MiB", "env": {"UCX_TLS": "tcp,self"}, "engine": engine}


def test_the_moves_are_sound_and_the_doctor_names_tcp(tmp_path):
    config = {
        "prefill": pool(data_parallel_size=2),
        "decode": pool(data_parallel_size=2, tensor_parallel_size=2),
        "health": {"suspect_s": 120},
    }
    with running(tmp_path, config) as cluster:
        findings = cluster.client.examine(300).findings
    assert {(one.move, one.transport == "TCP") for one in findings} == {
        ("hand-off", True),
        ("retraction", False),
        ("migration", True),
    }
    assert doctor.problems(findings, tolerance=0.25, allow_tcp=True) == []
    (problem,) = doctor.problems(findings, tolerance=0.25, allow_tcp=False)
    assert "FELL BACK TO TCP" in problem and "prefill-1 to decode-1" in problem
