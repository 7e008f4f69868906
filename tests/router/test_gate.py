"""A router's real ports, in this process."""

import ssl
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import httpx
import openai
import pytest
import yaml
from certificates import Authority, ssl_context
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from light_router import LightRouter
from running import wait_for
from services import RedisServer
from typer.testing import CliRunner

from baton import AsyncClient, BatonError, Client, Tls
from baton.config import Config
from deploy.cli import app
from router import credentials, gate

ADMIN, METRICS, ALICE, BOB = (f"{name}-0123456789abcdef" for name in ("admin", "metrics", "alice", "bob"))
KEYS = {
    "admin_keys": [ADMIN],
    "metrics_keys": [METRICS],
    "tenants": {"alice": {"keys": [ALICE]}, "bob": {"keys": [BOB], "requests_per_minute": 2}},
}
Code = grpc.StatusCode


class Served:
    def __init__(self, router):
        self.grpc, self._http = (f"127.0.0.1:{port}" for port in router.ports)

    def generate(self, key=None, tls=False, **options):
        """The tenant that was served, or the error."""
        with Client(self.grpc, api_key=key, tls=tls) as client:
            try:
                return next(client.generate([1, 2, 3], **options)).text.partition(" ")[2]
            except BatonError as error:
                return error

    def http(self, path="/v1/completions", key=None, tls=None, **headers):
        headers |= {"authorization": f"Bearer {key}"} if key else {}
        url, method = f"http{'s' * bool(tls)}://{self._http}{path}", "POST" if "v1" in path else "GET"
        return httpx.request(method, url, headers=headers, verify=tls and ssl_context(tls), trust_env=False)


@contextmanager
def serving(folder, keys=None, seat=0, **settings):
    if keys:
        (folder / "keys.yaml").write_text(yaml.safe_dump(keys))
        settings["access"] = {"keys_file": folder / "keys.yaml"}
    router = LightRouter(Config(model=str(folder), **settings), "id", b"key", (0, 0), False, seat)
    router.connect()
    try:
        yield Served(router)
    finally:
        router.drain(alone=False)


@pytest.fixture(autouse=True)
def quick_reloads(monkeypatch):
    monkeypatch.setattr(credentials, "POLL_S", 0.02)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("keyed"), KEYS) as served:
        yield served


@pytest.mark.parametrize(
    ("key", "code", "status"),
    [
        (None, Code.UNAUTHENTICATED, 401),
        (ALICE[:-1], Code.UNAUTHENTICATED, 401),
        (ADMIN, Code.PERMISSION_DENIED, 403),
        (METRICS, Code.PERMISSION_DENIED, 403),
    ],
)
def test_only_a_tenants_key_generates(keyed, key, code, status):
    assert keyed.generate(key).code == code
    assert (reply := keyed.http(key=key)).status_code == status
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("key", "code"),
    [(None, Code.UNAUTHENTICATED), (ALICE, Code.PERMISSION_DENIED), (METRICS, Code.PERMISSION_DENIED)],
)
def test_an_admin_call_without_the_admin_key_is_refused(keyed, key, code):
    with Client(keyed.grpc, api_key=key) as client:
        for call in (
            client.status,
            client.shutdown,
            lambda: client.drain("x"),
            lambda: client.scale("decode", 2),
        ):
            with pytest.raises(BatonError) as refusal:
                call()
            assert refusal.value.code == code


async def test_the_async_client_sends_its_key(keyed):
    async with (
        AsyncClient(keyed.grpc, api_key=ADMIN) as admin,
        AsyncClient(keyed.grpc, api_key=ALICE) as alice,
    ):
        assert not (await admin.status()).workers
        assert [response.text.split()[1] async for response in alice.generate([1])] == ["alice"]


def test_the_key_names_the_tenant(keyed):
    assert keyed.generate(ALICE) == keyed.generate(ALICE, tenant="alice") == "alice"
    assert str(keyed.generate(ALICE, tenant="bob")).startswith("403")
    assert keyed.http(**{"x-api-key": ALICE}).text.endswith(" alice")
    assert keyed.http(key=ALICE, **{"x-baton-tenant": "bob"}).status_code == 403


def test_health_needs_no_key_and_metrics_and_reflection_do(keyed):
    assert keyed.http("/health").status_code == 200
    assert [keyed.http("/metrics", key).status_code for key in (None, ALICE, METRICS, ADMIN)] == [
        401,
        403,
        200,
        200,
    ]
    with grpc.insecure_channel(keyed.grpc) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        question = reflection_pb2.ServerReflectionRequest(list_services="")
        assert "AdminService" in str(next(ask(iter([question]), metadata=[("x-api-key", ALICE)])))
        assert ask(iter([question])).code() == Code.UNAUTHENTICATED


def test_openais_client_knows_the_errors(keyed):
    def complete(key):
        http, url = httpx.Client(trust_env=False), str(keyed.http("/health").url.join("/v1"))
        with openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http) as client:
            client.completions.with_raw_response.create(model="m", prompt="p")

    with pytest.raises(openai.AuthenticationError) as refusal:
        complete("wrong")
    assert refusal.value.code == "invalid_api_key"
    with pytest.raises(openai.RateLimitError) as refusal:
        for _ in range(3):
            complete(BOB)
    assert 0 < int(refusal.value.response.headers["retry-after"]) <= 30


def test_the_command_line_takes_keys_from_the_environment(keyed):
    def baton(*arguments, **environment):
        return CliRunner().invoke(app, [*arguments, "--address", keyed.grpc], env=environment)

    both = {"BATON_API_KEY": ALICE, "BATON_ADMIN_KEY": ADMIN}
    assert baton("generate", "hi", **both).stdout.endswith(" alice\n")
    assert baton("status", **both).exit_code == baton("status", "--api-key", ADMIN).exit_code == 0
    assert (result := baton("down")).exit_code == 1 and "BATON_ADMIN_KEY" in result.stderr


def test_without_keys_clients_name_their_tenant_and_admin_calls_must_be_local(tmp_path, monkeypatch):
    with serving(tmp_path) as served, Client(served.grpc) as client:
        assert served.generate("any-key", tenant="é") == "é"
        assert served.http(**{"x-baton-tenant": "é".encode()}).text.endswith(" é")
        assert served.http(**{"x-baton-tenant": "x" * 129}).status_code == 400
        client.status()
        monkeypatch.setattr(gate, "is_local", lambda peer: False)
        with pytest.raises(BatonError, match="own machine"):
            client.shutdown()


def test_which_peers_are_local(monkeypatch):
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth0": [SimpleNamespace(address="10.0.0.1")]})
    local = ["ipv4:127.0.0.1:9", "ipv6:%5B::1%5D:9", "ipv6:%5B::ffff:127.0.0.1%5D:9", "ipv4:10.0.0.1:9"]
    peers = [*local, "ipv4:10.0.0.2:9", "ipv6:%5Bfd00::1%5D:9"]
    assert list(filter(gate.is_local, peers)) == local


def test_a_key_is_replaced_under_an_open_stream(tmp_path):
    (tmp_path / "open").touch()
    with serving(tmp_path, KEYS) as served, Client(served.grpc, api_key=ALICE) as client:
        next(stream := client.generate("open"))
        (tmp_path / "keys.yaml").write_text(yaml.safe_dump(KEYS).replace(ALICE, ALICE + "2"))
        wait_for(lambda: served.generate(ALICE + "2") == "alice")
        assert served.http(key=ALICE).status_code == 401
        (tmp_path / "open").unlink()
        assert list(stream) == []


def test_routers_share_quotas_through_redis_and_serve_without_it(tmp_path):
    with (
        RedisServer() as redis,
        serving(tmp_path, KEYS, redis={"url": redis.url}) as first,
        serving(tmp_path, KEYS, seat=1, redis={"url": redis.url}) as second,
    ):
        assert first.generate(BOB) == first.generate(BOB) == "bob"
        wait_for(lambda: 'requests_total{tenant="bob"} 2.0' in second.http("/metrics", METRICS).text)
        redis.kill()
        assert "2 requests a minute" in str(second.generate(BOB))
        assert second.generate(ALICE) == "alice"


def is_served(served, tls):
    """Both ports must agree."""
    try:
        over_http = served.http(tls=tls).is_success
    except (httpx.TransportError, ssl.SSLError):
        over_http = False
    assert (served.generate(tls=tls or False) == "") == over_http
    return over_http


def test_a_certificate_is_replaced_and_a_bad_one_is_not_taken(tmp_path, caplog):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    cert, key = old.issue("router")
    with serving(tmp_path, tls={"cert_file": cert, "key_file": key}) as served:
        assert [is_served(served, tls) for tls in (Tls(old.file), Tls(new.file), None)] == [
            True,
            False,
            False,
        ]
        cert.write_text("half a file")
        wait_for(lambda: 'bad_file{file="tls"} 1' in served.http("/metrics", tls=Tls(old.file)).text)
        assert is_served(served, Tls(old.file))
        new.issue("router")
        wait_for(lambda: "Reloaded" in caplog.text)
        assert is_served(served, Tls(new.file)) and not is_served(served, Tls(old.file))
        status = ["status", "--address", served.grpc]
        assert CliRunner().invoke(app, status, env={"BATON_TLS_CA": str(new.file)}).exit_code == 0
        assert "--tls" in CliRunner().invoke(app, status).stderr


def test_mutual_tls_takes_the_clients_of_the_present_authority(tmp_path, caplog):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    (cert, key), clients_file = ours.issue("router"), tmp_path / "clients.pem"
    clients_file.write_bytes(ours.file.read_bytes())
    clients = [Tls(ours.file), Tls(ours.file, *ours.issue("a")), Tls(ours.file, *theirs.issue("b"))]
    with serving(
        tmp_path, tls={"cert_file": cert, "key_file": key, "client_ca_file": clients_file}
    ) as served:
        assert [is_served(served, tls) for tls in clients] == [False, True, False]
        clients_file.write_bytes(theirs.file.read_bytes())
        wait_for(lambda: "Reloaded" in caplog.text)
        assert [is_served(served, tls) for tls in clients] == [False, False, True]
