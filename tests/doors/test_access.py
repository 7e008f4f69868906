"""Keys and quotas through the real doors: a second router, with keys, before the same workers."""

import grpc
import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from running import wait_for

from baton import BatonError, Client, collect
from baton.config import AccessConfig
from baton.requests import make_request
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub

TENANTS = {"counted": {}, "plain": {}, "spent": {"tokens_per_minute": 1}, "narrow": {"max_streams": 2}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}


def key(name):
    return f"{name}-0123456789abcdef"


def header(name):
    return [("authorization", f"Bearer {key(name)}")]


class Keyed:
    def __init__(self, ports):
        self.grpc = f"127.0.0.1:{ports[0]}"
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{ports[1]}", trust_env=False, timeout=60)

    def generate(self, tenant, request):
        with grpc.insecure_channel(self.grpc) as channel:
            return list(InferenceServiceStub(channel).Generate(request, metadata=header(tenant)))

    def chat(self, tenant, **fields):
        return self.http.post("/v1/chat/completions", json=CHAT | fields, headers=header(tenant))

    def used(self, tenant):
        families = text_string_to_metric_families(self.http.get("/metrics", headers=header("admin")).text)
        return {
            family.name.removeprefix("baton_tenant_"): sample.value
            for family in families
            for sample in family.samples
            if sample.labels.get("tenant") == tenant
        }


@pytest.fixture(scope="module")
def keyed(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("keyed") / "keys.yaml"
    tenants = {name: {"keys": key(name), **quota} for name, quota in TENANTS.items()}
    path.write_text(yaml.safe_dump({"admin_keys": key("admin"), "tenants": tenants}))
    config = shared.router._config.model_copy(update={"access": AccessConfig(keys_file=path)})
    router = type(shared.router)(config, "keyed", b"key", (0, 0), False)
    router.exchange(shared.router._directory.membership)
    router.connect()
    yield Keyed(router.ports)
    router.drain(alone=False)


def test_the_metrics_add_up_to_the_usage_in_the_replies(doors, keyed):
    doors.say("One two three")
    usages = [keyed.chat("counted", n=n, stream=False).json()["usage"] for n in (1, 3)]
    usage = keyed.generate("counted", make_request("Count", {"n": 2}))[-1].usage
    tokens = {
        name: getattr(usage, name) + sum(one[name] for one in usages)
        for name in ("prompt_tokens", "completion_tokens")
    }
    assert keyed.used("counted") == {"requests": 3, "refusals": 0, "streams": 0, **tokens}


def test_the_key_decides_the_cache_and_bounds_the_priority(doors, keyed):
    doors.say("Hi")
    assert keyed.chat("plain", priority=1).status_code == 200 and "plain" in doors.last_request.cache_salt
    assert keyed.chat("plain", priority=-1).status_code == 403
    for options in ({"priority": -1}, {"tenant": "counted"}):
        with pytest.raises(grpc.RpcError) as refusal:
            keyed.generate("plain", make_request("Hi", options))
        assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_a_spent_quota_refuses_new_calls_and_lets_its_tenant_resume(doors, keyed):
    doors.say("One two three four", step_s=0.02)
    responses = keyed.generate("spent", request := make_request("Count", {}))
    with Client(keyed.grpc, api_key=key("spent")) as client, pytest.raises(BatonError) as refusal:
        next(client.generate("Count"))
    assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED and refusal.value.retry_after_s > 60
    assert keyed.chat("spent").status_code == 429
    first = responses[0]
    request.resume.CopyFrom(pb.Resume(token=first.resume_token, token_ids=first.token_ids))
    assert collect([first, *keyed.generate("spent", request)])[0].text == "One two three four"
    with pytest.raises(grpc.RpcError, match="resume token"):
        keyed.generate("plain", request)


def test_streams_past_the_limit_are_refused_until_one_ends(doors, keyed):
    doors.say("Slow " * 99, step_s=0.2)
    assert keyed.chat("narrow", n=3).status_code == 400
    with Client(keyed.grpc, api_key=key("narrow")) as client:
        next(stream := client.generate("Hi", n=2))
        assert (reply := keyed.chat("narrow")).status_code == 429 and reply.headers["retry-after"] == "1"
        stream.close()
    wait_for(lambda: not keyed.used("narrow")["streams"])
    assert keyed.chat("narrow", max_tokens=1).status_code == 200
