"""The front ends that are compared, each with stub engines behind it."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import yaml

from baton import AsyncClient
from processes import LOOPBACK, Process, free_port, script
from stub_model import MAX_TOKENS

MODEL = "stub"
_HERE = Path(__file__).parent
_ENVIRONMENT = {"PYTHONPATH": str(_HERE), "BATON_PLATFORM": "cpu", "OMP_NUM_THREADS": "1"}
_SERVE = f"""
    --served-model-name {MODEL} --host {LOOPBACK} --disable-uvicorn-access-log
    --reasoning-parser deepseek_v4 --tool-call-parser deepseek_v4 --enable-auto-tool-choice
    --load-format dummy --max-model-len {MAX_TOKENS} --max-num-seqs 4 --max-num-batched-tokens 256
    --kv-cache-memory-bytes {2 << 30} --no-enable-prefix-caching --distributed-executor-backend uni
    --worker-extension-cls stub_engine.Extension
"""


@dataclass
class Running:
    # By protocol.
    addresses: dict[str, str]
    # Those whose CPU time counts.
    processes: list[psutil.Process]

    def cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def resident_mb(self) -> float:
        return sum(process.memory_info().rss for process in self.processes) / 1e6


@asynccontextmanager
async def baton(model: Path, logs: Path) -> AsyncIterator[Running]:
    config = {
        "model": str(model),
        "aliases": [MODEL],
        "store": {"bytes": 0},
        "router": {"grpc_port": 0, "http_port": 0, "drain_s": 0},
    }
    (path := logs / "baton.yaml").write_text(yaml.safe_dump(config))
    async with AsyncExitStack() as stack:
        up = _start(
            stack, [sys.executable, str(_HERE / "stub_baton.py"), "up", str(path)], logs / "baton.log"
        )
        while not (ready := re.search(r"^ready grpc=(\S+) http=(\S+)\n", up.log.read_text(), re.MULTILINE)):
            up.check()
            await asyncio.sleep(0.2)
        async with AsyncClient(ready[1]) as client:
            (router,) = (await client.status()).routers
        yield Running({"grpc": ready[1], "http": ready[2]}, [psutil.Process(router.pid)])


def stock(rust: bool) -> Callable:
    """`vllm-router` before a prefill and a decode server."""

    @asynccontextmanager
    async def run(model: Path, logs: Path) -> AsyncIterator[Running]:
        before = set(psutil.Process().children(recursive=True))
        prefill, decode, router, metrics = (free_port() for _ in range(4))
        async with AsyncExitStack() as stack:
            servers = {
                port: _start(
                    stack,
                    [script("vllm"), "serve", str(model), "--port", str(port), *_SERVE.split()],
                    logs / f"{'rust' if rust else 'python'}-{port}.log",
                    VLLM_USE_RUST_FRONTEND=str(int(rust)),
                )
                for port in (prefill, decode)
            }
            for port, server in servers.items():
                await _wait_for_health(server, port)
            flags = f"""
                --host {LOOPBACK} --port {router} --prometheus-host {LOOPBACK} --prometheus-port {metrics}
                --vllm-pd-disaggregation --prefill http://{LOOPBACK}:{prefill} --decode http://{LOOPBACK}:{decode}
                --policy round_robin --log-level warning
            """
            await _wait_for_health(
                _start(stack, [script("vllm-router"), *flags.split()], logs / "router.log"), router
            )
            started = set(psutil.Process().children(recursive=True)) - before
            yield Running({"http": f"{LOOPBACK}:{router}"}, [p for p in started if "Engine" not in p.name()])

    return run


def _start(stack: AsyncExitStack, command: Sequence[str], log: Path, **environment: str) -> Process:
    log.unlink(missing_ok=True)
    process = Process(command, _ENVIRONMENT | environment, log)
    stack.push_async_callback(process.stop)
    return process


async def _wait_for_health(process: Process, port: int) -> None:
    async with aiohttp.ClientSession() as session:
        while True:
            process.check()
            with suppress(aiohttp.ClientError):
                async with session.get(f"http://{LOOPBACK}:{port}/health") as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(0.5)


SYSTEMS = {"baton": baton, "vllm": stock(rust=False), "vllm-rust": stock(rust=True)}
