"""What an operator sees of a running cluster: metrics, traces and `baton doctor`."""

import json
import re
import subprocess
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families
from running import BATON, job, prompt, wait_for

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy" / "monitoring"


def samples(cluster):
    families = text_string_to_metric_families(cluster.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(cluster, name, **labels):
    return sum(s.value for s in samples(cluster) if s.name == name and labels.items() <= s.labels.items())


def doctor(cluster):
    command = [BATON, "doctor", "--tokens", "300", "--tolerance", "0", "--address", cluster.grpc]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_dashboard_and_the_alerts_use_live_names_and_labels(cluster):
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [one["expr"] for one in [*rules, *(target for panel in panels for target in panel["targets"])]]
    live = {sample.name: sample.labels.keys() for sample in samples(cluster)} | {"baton_bad_file": {"file"}}
    for query in queries:
        names = re.findall(r"baton_\w+", query)
        assert names and set(names) <= live.keys(), query
        labels = ",".join(re.findall(r"by \(([^)]+)\)", query) + re.findall(r"\{(\w+)=", query))
        assert set(re.findall(r"\w+", labels)) <= {label for name in names for label in live[name]}, query
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert all(f"`{rule['alert']}`" in manual for rule in rules)
    documented = {re.sub(r"_(bucket|count|sum)$", "", name) for name in live if "_tenant_" not in name}
    assert not [name for name in documented if f"`{name}`" not in manual]


async def test_an_answer_is_counted_once_and_its_blocks_by_group(cluster):
    before = {
        name: value(cluster, f"baton_{name}_seconds_count") for name in ("queue", "first_token", "request")
    }
    finished, held = value(cluster, "baton_requests_total", outcome="finished"), []

    def look(tokens):
        if not any(held):
            held[:] = [
                s.value
                for s in samples(cluster)
                if s.name == "baton_group_blocks" and s.labels["role"] == "decode"
            ]

    await cluster.answer(*job(300, 100), on_token=look)
    assert all(value(cluster, f"baton_{name}_seconds_count") == count + 1 for name, count in before.items())
    assert value(cluster, "baton_requests_total", outcome="finished") == finished + 1
    assert len(held) == 5 and all(held) and 20 < sum(held) <= 2 + 26
    wait_for(lambda: not value(cluster, "baton_group_blocks"))


def test_one_trace_follows_a_request_through_router_prefill_and_decode(cluster, collector):
    trace, parent = "ab" * 16, "cd" * 8
    body = {"prompt": prompt(20), "max_tokens": 3, "n": 2, "ignore_eos": True}
    cluster.http.post("/v1/completions", json=body).raise_for_status()  # Not sampled.
    cluster.http.post("/v1/completions", json=body, headers={"traceparent": f"00-{trace}-{parent}-01"})
    wait_for(lambda: len(collector.spans) >= 8, 20)
    names = {span.span_id.hex(): span.name for _, span in collector.spans} | {parent: "client"}
    assert {span.trace_id.hex() for _, span in collector.spans} == {trace}
    assert {(service, span.name, names[span.parent_span_id.hex()]) for service, span in collector.spans} == {
        ("baton-router", "request", "client"),
        ("baton-prefill", "prefill", "request"),
        ("baton-decode", "decode", "request"),
        ("baton-decode", "hand-off", "decode"),
    }


def test_the_doctor_passes_a_sound_cluster_and_fails_a_damaged_cache(cluster):
    sound = doctor(cluster)
    assert sound.returncode == 0, sound.stdout + sound.stderr
    rows = [line for line in sound.stdout.splitlines() if line.startswith(("hand-off", "retraction"))]
    assert len(rows) == 2 and all("shared memory" in row and row.count(" 1/1 ") == 2 for row in rows)
    assert "No migration was tried" in sound.stdout

    (body,) = {s.labels["group"][0] for s in samples(cluster) if s.labels.get("group", "").endswith("body")}
    cluster.tap.damage("unnoticed", int(body))
    damaged = doctor(cluster)
    assert damaged.returncode == 1 and "the hand-off of 300 tokens" in damaged.stderr
    assert "changed the logprobs" in damaged.stderr
