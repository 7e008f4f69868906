"""A real router with V4's real vocabulary, in this process, before workers that say what they are told to."""

import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai

from baton import Client
from baton.config import Config
from baton.registry import Entry, Membership

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


class Scripted:
    def __init__(self, folder):
        import stub_model
        from stub_worker import StubWorker

        from router.server import Router

        stub_model.build(folder)
        self._folder = folder
        engine = {"served_model_name": "v4", "renderer_num_workers": 1}
        config = Config(
            model=str(folder), aliases=["latest"], decode={"engine": engine}, router={"drain_s": 0}
        )
        self.workers = {name: StubWorker(name, config, "127.0.0.1") for name in ("prefill-0", "decode-0")}
        self.router = Router(config, "test", b"key", (0, 0), False)
        entries = [
            Entry(id=name, kind=name.partition("-")[0], state="ready", address=worker.address)
            for name, worker in self.workers.items()
        ]
        self.router.exchange(Membership(version=1, entries=entries))
        self.router.connect()
        self.cluster = self.router._cluster
        self.tokenizer = self.cluster.frontend.renderer.tokenizer
        self.grpc, self.url = f"127.0.0.1:{self.router.ports[0]}", f"http://127.0.0.1:{self.router.ports[1]}"
        self.say("Hi")
        self.client = Client(self.grpc)
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def say(self, text, step_s=0.0):
        """Every answer from now on, with the end of sequence after it. Returns its tokens."""
        import stub_model

        token_ids = [*self.tokenizer.encode(text), stub_model.EOS]
        stub_model.write_script(self._folder, token_ids, step_s)
        return token_ids

    @property
    def last_request(self):
        """What the prefill worker was last sent."""
        return self.workers["prefill-0"].last_request

    def close(self):
        self.client.close()
        self.router.drain(alone=False)
        for worker in self.workers.values():
            worker.close()


@contextmanager
def trap():
    """Yields the URL of a port of our own, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        listener.setblocking(False)
        try:
            listener.accept()
        except BlockingIOError:
            return
        raise AssertionError("something has connected to an address that a client chose")
