"""Servers without vLLM, for testing the control plane in seconds. As a program, `baton` with them.

A worker takes its cues from files in the folder that its model names, and notes its calls there.
"""

import os
import sys
import time
from pathlib import Path

from baton import startup

COMMAND = (sys.executable, __file__)


class Worker:
    def __init__(self, worker_id, config, host, rendezvous=None):
        self._id, self._folder = worker_id, Path(config.model)
        self.address = f"{worker_id}:{os.getpid()}"
        settings = os.environ["BATON_SECRET"], os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"], os.nice(0)
        (self._folder / f"{worker_id}.settings").write_text(" ".join(map(str, settings)))
        place = rendezvous and f"{rendezvous.rank} {rendezvous.address}"
        facts = place, os.environ.get("FLAVOUR"), os.environ.get("TRITON_CACHE_DIR")
        (self._folder / f"{worker_id}.place").write_text(" ".join(map(str, facts)))
        startup.enter(startup.LOADING)
        while (self._folder / f"{worker_id}.hangs").exists():
            time.sleep(0.1)
        if (self._folder / "broken").exists():
            raise RuntimeError("the weights are missing")

    def use_stores(self, local, backup):
        self._note(f"use_stores {local} {backup}")

    def drain(self, timeout_s):
        self._note(f"drain {timeout_s:g}")

    def stalled_s(self):
        return 1e6 if (self._folder / f"{self._id}.stalled").exists() else 0

    def close(self):
        self._note("close")

    def _note(self, call):
        with (self._folder / f"{self._id}.calls").open("a") as calls:
            print(call, file=calls)


class Store:
    def __init__(self, size_bytes, host):
        self.address = f"store:{os.getpid()}"


if __name__ == "__main__":
    from deploy import cli, environment

    def prepare_then_replace(token, prepare=environment.prepare_for_ray):
        prepare(token)  # Before Ray is imported.
        from deploy.member import FACTORIES

        FACTORIES.update(
            prefill="light:Worker",
            decode="light:Worker",
            store="light:Store",
            router="light_router:LightRouter",
        )

    environment.prepare_for_ray = prepare_then_replace
    cli.app()
