"""Baton, started with `baton up` and driven over gRPC."""

import asyncio
import os
import re
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

import yaml

from baton.client import AsyncClient
from baton.v1.admin_pb2 import WorkerStatus
from measures import Figures, Trace
from processes import Process, script
from profiles import Profile
from system import CACHED, FAILED_MOVES, MB_MOVED, RECOMPUTED, RETRACTIONS, Rig, System, read_counters

_READY = re.compile(r"^ready grpc=(\S+) http=(\S+)\n", re.MULTILINE)
_LOG_FOLDER = re.compile(r"logs are in (.+)")
_BYTES = "baton_transfer_bytes_total"
_COUNTS = {
    RETRACTIONS: "baton_retractions_total",
    RECOMPUTED: "baton_recomputed_tokens_total",
    CACHED: "baton_cached_tokens_total",
    FAILED_MOVES: "baton_damaged_moves_total",
}


def cluster_config(profile: Profile, model: str, extra_engine: Mapping[str, Any]) -> dict[str, Any]:
    pools = {
        role: {
            "pool_bytes": profile.pool_bytes(role),
            "replicas": profile.decoders if role == "decode" else 1,
            "gpu_share": 100 // (1 + profile.decoders) / 100,
            "engine": {**profile.engine_arguments(role), **extra_engine},
        }
        for role in ("prefill", "decode")
    }
    router = {"grpc_port": 0, "http_port": 0}
    return {"model": model, **pools, "store": {"bytes": profile.store}, "router": router}


def _ready(workers: list[WorkerStatus]) -> list[WorkerStatus]:
    return [worker for worker in workers if worker.state == "ready"]


class Baton(System):
    def __init__(self, rig: Rig, extra_engine: Mapping[str, Any]) -> None:
        super().__init__("baton", rig)
        self.grpc_address = self.http_address = ""
        self._config = cluster_config(rig.profile, rig.model, extra_engine)
        self._log = rig.scratch / "baton-up.log"
        self._process: Process | None = None
        self._client: AsyncClient | None = None

    async def start(self) -> None:
        config = self.rig.scratch / f"{self.name}.yaml"
        config.write_text(yaml.safe_dump(self._config))
        self._process = Process([script("baton"), "up", str(config)], self.rig.profile.environment, self._log)
        while not (ready := _READY.search(self._log.read_text(errors="replace"))):
            self.check()
            await asyncio.sleep(0.2)
        self.grpc_address, self.http_address = ready.groups()
        self._client = AsyncClient(self.grpc_address)

    async def stop(self) -> None:
        if self._client:
            await self._client.close()
        if self._process:
            await self._process.stop()

    def check(self) -> None:
        if self._process:
            self._process.check()

    def logs(self) -> list[Path]:
        if not self._process:
            return []
        folder = _LOG_FOLDER.search(self._log.read_text(errors="replace"))
        return [self._log, *(sorted(Path(folder[1]).glob("*.log")) if folder else ())]

    async def generate(self, trace: Trace) -> None:
        assert self._client
        request = trace.request
        stream = self._client.generate(
            request.prompt, max_tokens=request.max_tokens, temperature=0, ignore_eos=True
        )
        async with aclosing(stream):
            async for response in stream:
                trace.add(len(response.token_ids), time.perf_counter())
                trace.token_ids += response.token_ids
                if trace.decoder_s is None and len(trace.tokens_s) > 1:
                    trace.decoder_s = trace.tokens_s[1]
                if trace.should_close:
                    return

    @asynccontextmanager
    async def one_decoder(self) -> AsyncIterator[WorkerStatus]:
        """Yields the decoder that gets every new stream, since the other is frozen meanwhile."""
        busy, other = await self._ready_decoders(2)
        os.kill(other.pid, signal.SIGSTOP)
        try:
            await self._ready_decoders(1)
            yield busy
        finally:
            os.kill(other.pid, signal.SIGCONT)
        await self._ready_decoders(2)

    async def take_out(self, decoder: WorkerStatus, *, kill: bool) -> None:
        """Returns when no more tokens can come from it."""
        assert self._client
        if kill:
            os.kill(decoder.pid, signal.SIGKILL)
        else:
            await self._client.drain(decoder.id)
        await self._decoders_when(
            lambda decoders: not any(w.id == decoder.id and w.running for w in decoders), poll_s=0.005
        )

    async def keep_one_decoder(self) -> None:
        assert self._client
        await self._client.scale("decode", 1)
        await self._decoders_when(
            lambda decoders: [w.state for w in decoders if w.state != "dead"] == ["ready"]
        )

    async def _ready_decoders(self, count: int) -> list[WorkerStatus]:
        return _ready(await self._decoders_when(lambda decoders: len(_ready(decoders)) == count))

    async def _decoders_when(
        self, condition: Callable[[list[WorkerStatus]], bool], poll_s: float = 0.1
    ) -> list[WorkerStatus]:
        assert self._client
        while True:
            workers = (await self._client.status()).workers
            if condition(decoders := [w for w in workers if w.role == "decode"]):
                return decoders
            await asyncio.sleep(poll_s)

    async def counters(self) -> Counter[str]:
        names = [_BYTES, *_COUNTS.values()]
        counters = await read_counters(self.rig.http, self.http_address, names)
        # A counter that is absent must not pass for a zero.
        if missing := [name for name in names if name not in counters]:
            raise LookupError(f"/metrics lacks {', '.join(missing)}")
        return counters

    def costs(self, growth: Counter[str], traces: Sequence[Trace]) -> Figures:
        return {**{label: growth[name] for label, name in _COUNTS.items()}, MB_MOVED: growth[_BYTES] / 1e6}
