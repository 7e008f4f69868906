import json
import socket
import subprocess
import sys
import threading

import grpc
import pytest
from typer.testing import CliRunner

from baton.v1 import admin_pb2
from deploy import lifeline
from deploy.cli import app
from tests.baton.stub_router import StubRouter


class OrderedRouter(StubRouter):
    def Drain(self, request, context):
        self.requests.append(request)
        return admin_pb2.DrainResponse()

    def Scale(self, request, context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"no GPUs for {request.replicas} {request.role}")


@pytest.fixture
def router():
    with OrderedRouter() as router:
        yield router


@pytest.fixture
def closed_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def baton(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def assert_fails(result, expected):
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected in result.stderr and len(result.stderr.splitlines()) <= 2


def test_generate_sends_a_chat_message_unless_raw(router):
    assert baton("generate", "hi", "--seed", "3", "--address", router.address).stdout == "Hello\n"
    baton("generate", "hi", "--raw", "--address", router.address)
    chat, raw = router.requests
    assert (chat.chat.messages[0].content, chat.sampling.seed, raw.text) == ("hi", 3, "hi")


def test_status_json_includes_zeros(router):
    worker = {"id": "decode-0", "role": "decode", "state": "ready", "pid": 7}
    counts = {"running": 0, "used_blocks": 0, "total_blocks": 9, "group": "", "rank": 0}
    output = baton("status", "--json", "--address", router.address).stdout
    assert json.loads(output) == {"workers": [worker | counts], "routers": [], "stores": []}


def test_status_table(router):
    header, row = baton("status", "--address", router.address).stdout.splitlines()
    assert header.index("STATE") == row.index("ready")


def test_drain_is_silent_and_scale_reports_a_refusal(router):
    result = baton("drain", "decode-0", "--address", router.address)
    assert (result.exit_code, result.output, router.requests[0].worker) == (0, "", "decode-0")
    assert_fails(baton("scale", "decode", "9", "--address", router.address), "no GPUs for 9 decode")


def test_down_waits_for_the_port_to_close(router):
    assert baton("down", "--address", router.address).exit_code == 0
    assert router.stopped.is_set()


def test_down_waits_for_a_local_supervisor_whose_port_is_not_open(closed_address, tmp_path):
    supervisor = """
import pathlib, sys, threading, time
from deploy import lifeline
asked = threading.Event()
lifeline.hold(sys.argv[1], asked.set)
print(flush=True)
if asked.wait(20):
    time.sleep(0.3)
    pathlib.Path(sys.argv[2]).touch()
"""
    stopped = tmp_path / "stopped"
    command = [sys.executable, "-c", supervisor, closed_address, stopped]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert baton("down", "--address", closed_address).exit_code == 0
        assert stopped.exists()


def test_a_supervisor_does_not_stop_for_another_user(closed_address, monkeypatch):
    monkeypatch.setattr(lifeline, "_peer_user", lambda line: 54321)
    lifeline.hold(closed_address, (asked := threading.Event()).set)
    lifeline.pull(closed_address)  # Returns once it has been turned away, or has seen whose the socket is.
    assert not asked.wait(0.1)


@pytest.mark.parametrize(
    "command", [["status"], ["down"], ["generate", "hi"], ["drain", "decode-0"], ["scale", "decode", "2"]]
)
def test_no_cluster(closed_address, command):
    assert_fails(baton(*command, "--address", closed_address), f"no cluster answers at {closed_address}")


@pytest.mark.parametrize("address", ["50051", "localhost", "http://127.0.0.1:50051", "127.0.0.1:99999"])
def test_a_malformed_address(address):
    assert_fails(baton("status", "--address", address), "HOST:PORT")


def test_a_refused_request(router):
    assert_fails(baton("generate", "refuse", "--raw", "--address", router.address), "the prompt is too long")
    assert_fails(baton("generate", "hi", "--max-tokens", "-1", "--address", router.address), "max_tokens")


def test_up_refuses_a_bad_file(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text("decod: {}")
    result = python("from deploy.cli import app; app()", "up", path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"error: {path}: unknown key 'decod'; did you mean 'decode'?\n"


@pytest.mark.parametrize(("module", "heavy"), [("cli", "ray pydantic vllm torch"), ("up", "vllm torch")])
def test_imports_stay_light(module, heavy):
    result = python(f"import sys, deploy.{module}; print(set(sys.argv) & set(sys.modules))", *heavy.split())
    assert result.stdout == "set()\n"
