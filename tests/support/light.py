"""Servers without vLLM, for testing the control plane in seconds. As a program, `baton` with them.

A worker takes its cues from files in the folder that its model names, and notes its calls there.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

COMMAND = (sys.executable, __file__)


class Worker:
    def __init__(self, worker_id, config, host):
        self._id, self._folder = worker_id, Path(config.model)
        self.address = f"{worker_id}:{os.getpid()}"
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


class Cluster:
    """Has one open stream while the file "streaming" exists."""

    def __init__(self, folder):
        self.links, self.closed_because, self._folder = {}, "the cluster is starting", folder

    @property
    def problem(self):
        return self.closed_because

    @property
    def streams(self):
        return (self._folder / "streaming").exists()

    async def connect(self, addresses, key):
        (self._folder / f"{os.getpid()}.key").write_bytes(key)
        self.closed_because = None

    def follow(self, addresses):
        info, load = SimpleNamespace(total_blocks=1), SimpleNamespace(running=0, used_blocks=0)
        link = SimpleNamespace(info=info, load=load, alive=True)
        self.links = {address.partition(":")[0]: link for address in addresses}

    def state_of(self, worker_id):
        return "ready"

    def fail_all(self, reason, resumable):
        (self._folder / f"{os.getpid()}.resumable").write_text(str(resumable))


def make_router(config, *arguments):
    from starlette.responses import Response

    from router.server import Router

    cluster = Cluster(Path(config.model))

    async def health(scope, receive, send):
        await Response(status_code=503 if cluster.problem else 200)(scope, receive, send)

    class LightRouter(Router):
        def _build(self):
            return cluster, lambda server: None, health

    return LightRouter(config, *arguments)


if __name__ == "__main__":
    from deploy import cli, environment

    def prepare_then_replace(token, prepare=environment.prepare_for_ray):
        prepare(token)  # Before Ray is imported.
        from deploy.member import FACTORIES

        FACTORIES.update(
            prefill="light:Worker", decode="light:Worker", store="light:Store", router="light:make_router"
        )

    environment.prepare_for_ray = prepare_then_replace
    cli.app()
