"""Stock vLLM: two `vllm serve` processes joined by NixlConnector, with this module as their proxy."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from baton.config import Role
from measures import Figures, Trace, estimate_lost_tokens
from processes import LOOPBACK, Process, free_port, script
from profiles import Profile
from system import CACHED, FAILED_MOVES, MB_MOVED, RECOMPUTED, RETRACTIONS, Rig, System, read_counters
from workloads import Workloads

PREEMPTIONS = "vllm:num_preemptions_total"
_PROMPT_TOKENS = "vllm:prompt_tokens_total"
CACHED_TOKENS = "vllm:prompt_tokens_cached_total"
_NIXL_BYTES = "vllm:nixl_bytes_transferred_sum"
_NIXL_FAILURES = "vllm:nixl_num_failed_transfers_total"
_RELOADED_BYTES = "vllm:kv_offload_load_bytes_total"
_COUNTERS = (PREEMPTIONS, _PROMPT_TOKENS, CACHED_TOKENS, _NIXL_BYTES, _NIXL_FAILURES, _RELOADED_BYTES)


def engine_arguments(profile: Profile, role: Role, *, tuned: bool = False) -> dict[str, Any]:
    on_cpu = profile.experts is None
    nixl = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        **({"kv_buffer_device": "cpu"} if on_cpu else {}),
    }
    arguments = profile.engine_arguments(role) | {"kv_cache_memory_bytes": profile.pool_bytes(role)}
    if not tuned:
        return arguments | {"kv_transfer_config": nixl}
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "cpu_bytes_to_use": profile.store,
            "store_trigger": "on_compute",
            "offload_prompt_only": False,
        },
    }
    # The first connector with a hit wins, so NIXL leads. vLLM cannot offload from the CPU platform.
    connectors = [nixl] if on_cpu else [nixl, offloading]
    return arguments | {
        "enable_prefix_caching": True,
        "prefix_cache_retention_interval": profile.retention_interval,
        "kv_transfer_config": {
            **nixl,
            "kv_connector": "MultiConnector",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"connectors": connectors},
        },
    }


def serve_flags(arguments: Mapping[str, Any], port: int) -> list[str]:
    """What follows `vllm serve MODEL`."""
    flags = ["--host", LOOPBACK, "--port", str(port), "--tokens-only", "--disable-uvicorn-access-log"]
    for key, value in arguments.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


class Server:
    """One `vllm serve`."""

    def __init__(self, name: str, rig: Rig, arguments: Mapping[str, Any]) -> None:
        self.log = rig.scratch / f"{name}.log"
        self.address = ""
        self._rig = rig
        self._arguments = arguments
        self._process: Process | None = None

    def launch(self) -> None:
        """Does nothing if it is running."""
        if self._process and self._process.exit_code is None:
            return
        port = free_port()
        self.address = f"{LOOPBACK}:{port}"
        environment = {
            **self._rig.profile.environment,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
        }
        command = [script("vllm"), "serve", self._rig.model, *serve_flags(self._arguments, port)]
        self._process = Process(command, environment, self.log)

    def check(self) -> None:
        if self._process:
            self._process.check()

    async def is_ready(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(1), self._rig.http.get(f"http://{self.address}/health") as response:
                return response.ok
        return False

    async def stream(self, body: Mapping[str, Any], trace: Trace, repeats_a_token: bool) -> None:
        async with self.generate({**body, "stream": True}) as response:
            async for line in response.content:
                now_s = time.perf_counter()
                trace.token_ids += (new := _token_ids(line))
                tokens = len(new)
                if tokens and repeats_a_token and trace.decoder_s is None:
                    trace.decoder_s = now_s
                    tokens -= 1
                trace.add(tokens, now_s)
                if trace.should_close:
                    response.close()
                    return

    async def stop(self) -> None:
        if self._process:
            await self._process.stop()

    @asynccontextmanager
    async def generate(self, body: Mapping[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        """Uses the token-only endpoint: `/v1/completions` echoes the prompt whenever it returns token ids."""
        url, headers = f"http://{self.address}/inference/v1/generate", {"Content-Type": "application/json"}
        async with self._rig.http.post(url, data=msgspec.json.encode(body), headers=headers) as response:
            if not response.ok:
                raise RuntimeError(f"{self.log.stem} answered {response.status}: {await response.text()}")
            yield response


class Stock(System):
    """Owns its decoder. The prefill server may be shared, and is stopped by whoever made it."""

    def __init__(self, name: str, rig: Rig, prefill: Server, *, tuned: bool) -> None:
        super().__init__(name, rig)
        self._prefill = prefill
        self._decode = Server(f"{name}-decode", rig, engine_arguments(rig.profile, "decode", tuned=tuned))

    async def start(self) -> None:
        self._prefill.launch()
        self._decode.launch()
        while not (await self._prefill.is_ready() and await self._decode.is_ready()):
            self.check()
            await asyncio.sleep(0.2)

    async def stop(self) -> None:
        await self._decode.stop()

    def check(self) -> None:
        self._prefill.check()
        self._decode.check()

    def logs(self) -> list[Path]:
        return [self._prefill.log, self._decode.log]

    async def generate(self, trace: Trace) -> None:
        request = trace.request
        prompt = msgspec.Raw(msgspec.json.encode(request.prompt))
        hand_over = {"do_remote_decode": True, "do_remote_prefill": False}
        async with self._prefill.generate(self._body(prompt, 1, kv_transfer_params=hand_over)) as response:
            reply = await response.read()
        trace.add(1, time.perf_counter())
        transfer = msgspec.json.decode(reply)["kv_transfer_params"]
        if not transfer:
            raise RuntimeError("the prefill server offered no cache")

        body = self._body(prompt, request.max_tokens, kv_transfer_params=transfer)
        await self._decode.stream(body, trace, repeats_a_token=True)

    async def warm_up_extras(self, workloads: Workloads) -> None:
        """A preempted request is prefilled again on the decoder, so that has to be warm too."""
        request = workloads.request(workloads.profile.overload[1], 2)
        async with self._decode.generate(self._body(request.prompt, request.max_tokens)) as response:
            await response.read()

    async def counters(self) -> Counter[str]:
        counters = await read_counters(self.rig.http, self._decode.address, _COUNTERS)
        prefill = await read_counters(self.rig.http, self._prefill.address, [CACHED_TOKENS])
        counters[CACHED] = prefill[CACHED_TOKENS]
        return counters

    def costs(self, growth: Counter[str], traces: Sequence[Trace]) -> Figures:
        # vLLM counts the prompt tokens of a request's first pass, and nothing of what follows a preemption.
        first_pass = growth[_PROMPT_TOKENS] - growth[CACHED_TOKENS]
        checkpoint_tokens = self.rig.profile.retention_interval if growth[_RELOADED_BYTES] else None
        lost = estimate_lost_tokens(traces, growth[PREEMPTIONS], checkpoint_tokens)
        return {
            RETRACTIONS: growth[PREEMPTIONS],
            f"{RECOMPUTED}, estimated": first_pass + lost,
            CACHED: growth[CACHED],
            FAILED_MOVES: growth[_NIXL_FAILURES],
            MB_MOVED: (growth[_NIXL_BYTES] + growth[_RELOADED_BYTES]) / 1e6,
        }

    def _body(self, prompt: msgspec.Raw | list[int], max_tokens: int, **fields: Any) -> dict[str, Any]:
        # Systems get the same prompts, so without a salt the second would hit a shared prefill cache.
        return greedy(prompt, max_tokens, cache_salt=self.name, **fields)


def greedy(prompt: msgspec.Raw | list[int], max_tokens: int, **fields: Any) -> dict[str, Any]:
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return {"token_ids": prompt, "sampling_params": sampling, **fields}


def _token_ids(line: bytes) -> list[int]:
    if not line.startswith(b"data: {"):
        return []
    event = msgspec.json.decode(line[6:])
    if "error" in event:
        raise RuntimeError(f"the decoder failed the stream: {event['error']}")
    return [token for choice in event["choices"] for token in choice.get("token_ids") or ()]
