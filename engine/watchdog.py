"""Judges an engine by whether its requests get steps. What its port says counts for nothing."""

import asyncio
import time
from collections.abc import Callable

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

from engine.connector import PROBE
from engine.core import Engine

BEAT_S = 0.5
NO_ROUTER = -1


class Watchdog:
    """Requests can wait for good reasons, so after half the time without a step it runs one of its own."""

    def __init__(self, engine: Engine, suspect_s: float) -> None:
        self._engine, self._suspect_s = engine, suspect_s
        self._sound_s = time.monotonic()
        self._probe: asyncio.Task[None] | None = None
        self.beats = 0

    @property
    def stalled_s(self) -> float:
        """0 unless the engine is suspect. Any thread may read this."""
        stalled_s = time.monotonic() - self._sound_s
        return stalled_s if stalled_s >= self._suspect_s else 0

    def doubt(self) -> None:
        """Have the engine prove that it works."""
        self._probe = self._probe or asyncio.create_task(self.probe(1))

    async def watch(self, has_requests: Callable[[], bool], on_beat: Callable[[], None]) -> None:
        steps, group = self._engine.steps, self._engine.group
        while True:
            proven = self._probe is not None and self._probe.done()
            if proven:
                self._probe = None
            is_held_up = group is not None and group.waited_s > BEAT_S
            is_idle = not (self._probe or has_requests() or is_held_up)
            if steps != (steps := self._engine.steps) or proven or is_idle:
                self._sound_s = time.monotonic()
            elif time.monotonic() - self._sound_s > self._suspect_s / 2 - BEAT_S:
                self.doubt()
            self.beats += 1
            on_beat()
            await asyncio.sleep(BEAT_S)

    async def probe(self, prompt_tokens: int) -> None:
        """Returns when the engine has answered a prompt, or has neither work nor the room for this."""
        engine = self._engine
        request: Request = engine.core.preprocess_add_request(
            EngineCoreRequest(
                request_id=f"{PROBE}{self.beats}",
                prompt_token_ids=np.zeros(prompt_tokens, np.int32),
                mm_features=None,
                sampling_params=SamplingParams(max_tokens=2, ignore_eos=True, seed=0),
                pooling_params=None,
                arrival_time=time.time(),
                lora_request=None,
                cache_salt=PROBE,
                data_parallel_rank=None,
                client_index=NO_ROUTER,
            )
        )[0]

        def start() -> bool | None:
            blocks = engine.footprint.blocks(prompt_tokens)
            if (
                engine.pool.total_blocks - engine.pool.used_blocks >= blocks
                and len(engine.scheduler.requests) < engine.scheduler.max_num_active_reqs
            ):
                engine.run(request)
                return True
            return None if engine.has_work() else False

        if await engine.until(start):
            await engine.until(lambda: request.is_finished() or None)
