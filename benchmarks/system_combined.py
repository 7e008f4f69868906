"""One plain `vllm serve` that prefills and decodes, with the memory of both pools."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from measures import Figures, Trace
from system import CACHED, RETRACTIONS, Rig, System, read_counters
from system_stock import CACHED_TOKENS, PREEMPTIONS, Server, greedy


class Combined(System):
    def __init__(self, rig: Rig) -> None:
        super().__init__("combined", rig)
        pool = {"kv_cache_memory_bytes": rig.profile.prefill_pool + rig.profile.decode_pool}
        self._server = Server(self.name, rig, rig.profile.engine_arguments("combined") | pool)

    async def start(self) -> None:
        self._server.launch()
        while not await self._server.is_ready():
            self.check()
            await asyncio.sleep(0.2)

    async def stop(self) -> None:
        await self._server.stop()

    def check(self) -> None:
        self._server.check()

    def logs(self) -> list[Path]:
        return [self._server.log]

    async def generate(self, trace: Trace) -> None:
        await self._server.stream(
            greedy(trace.request.prompt, trace.request.max_tokens), trace, repeats_a_token=False
        )

    async def counters(self) -> Counter[str]:
        return await read_counters(self.rig.http, self._server.address, [PREEMPTIONS, CACHED_TOKENS])

    def costs(self, growth: Counter[str], traces: Sequence[Trace]) -> Figures:
        return {RETRACTIONS: growth[PREEMPTIONS], CACHED: growth[CACHED_TOKENS]}
