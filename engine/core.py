"""An unmodified vLLM engine, stepping on a thread of its own.

The scheduler and its pool belong to that thread. Other code reaches them between two steps, through
`submit` and `until`, and hears of each step through `on_step`.
"""

import asyncio
import concurrent.futures
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request, RequestStatus

from baton import startup
from engine.connector import BatonConnector
from engine.group import Group
from engine.pool import Pool

logger = logging.getLogger(__name__)

# Returns whether it is done. If not, it is tried again whenever something may have changed.
Chore = Callable[[], bool]
StepOutputs = dict[int, EngineCoreOutputs]

NEVER = sys.maxsize
# How long to wait for a chore after a step that computed nothing, such as one short of a grammar.
STALLED_WAIT_S = 0.001


def settled(request: Request) -> int:
    """The tokens of a running request whose steps have ended."""
    return request.num_computed_tokens - request.num_in_flight_tokens


class _Core(EngineCore):
    def _initialize_kv_caches(self, vllm_config: VllmConfig) -> Any:
        startup.enter(startup.COMPILING)
        return super()._initialize_kv_caches(vllm_config)


class Engine:
    def __init__(
        self,
        config: VllmConfig,
        loop: asyncio.AbstractEventLoop,
        on_step: Callable[[StepOutputs], None],
        group: Group | None = None,
    ) -> None:
        """Blocks until the model is loaded. `on_step` is called on `loop`."""
        self.config, self._loop, self._on_step, self.group = config, loop, on_step, group
        self._inbox = queue.SimpleQueue[Chore]()
        self._chores: list[Chore] = []
        self._paused: set[Request] = set()
        self._prefill_only: set[Request] = set()
        # Run when a step is scheduled, and before its windows are freed. Any thread may edit this.
        self.pinners: set[Callable[[], None]] = set()
        self._stopping = False
        # Those that computed something.
        self.steps = 0
        started = concurrent.futures.Future[None]()
        self._thread = threading.Thread(target=self._run, args=(started,), name="engine", daemon=True)
        self._thread.start()
        started.result()

    def submit(self, work: Callable[[], object]) -> None:
        """Run `work` between two steps, after all that was submitted before."""

        def chore() -> bool:
            work()
            return True

        self._inbox.put(chore)

    def until[T](self, attempt: Callable[[], T | None]) -> asyncio.Future[T]:
        """Run `attempt` between steps until it returns a result. Once cancelled, it does not start."""
        future: asyncio.Future[T] = self._loop.create_future()

        def settle(set_outcome: Callable[[Any], None], outcome: object) -> None:
            self._loop.call_soon_threadsafe(lambda: None if future.done() else set_outcome(outcome))

        def chore() -> bool:
            try:
                if not future.cancelled():
                    if (result := attempt()) is None:
                        return False
                    settle(future.set_result, result)
            except Exception as error:
                settle(future.set_exception, error)
            return True

        self._inbox.put(chore)
        return future

    def stop(self) -> None:
        self._stopping = True
        self.submit(lambda: None)
        self._thread.join()

    # On the engine's thread.

    def run(self, request: Request, prefill_only: bool = False) -> None:
        """Start or resume a request. If `prefill_only`, pause it with the step that samples a token."""
        request.next_decode_eligible_step = 0
        self._paused.discard(request)
        if request.request_id not in self.scheduler.requests:
            self.core.add_request(request)
        if prefill_only:
            self._prefill_only.add(request)

    def pause(self, request: Request) -> None:
        """Schedule no more steps for a running request. It keeps its blocks."""
        if not request.is_finished():
            request.next_decode_eligible_step = NEVER
            self._paused.add(request)

    def is_paused(self, request: Request) -> bool:
        return request in self._paused

    def limit_chunks(self, tokens: int) -> None:
        """The most tokens of one prompt in one step; 0 for the whole step."""
        self.config.scheduler_config.long_prefill_token_threshold = tokens

    def remove(self, request: Request) -> None:
        """Free a request's blocks, after any step that still writes them."""
        self._paused.discard(request)
        self._prefill_only.discard(request)
        self.core.abort_requests([request.request_id])
        self.scheduler.kv_cache_manager.free(request)  # Those of a load that never ran.

    def _run(self, started: concurrent.futures.Future[None]) -> None:
        try:
            self._build()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        try:
            computed = False
            while not self._stopping:
                is_busy = computed or (self.group and self.group.is_stepping)
                self._do_chores(0 if is_busy else STALLED_WAIT_S if self.has_work() else None)
                computed = self._advance_with(self.group) if self.group else self._advance()
        except BaseException as error:
            logger.exception("The engine failed")
            startup.let_the_cause_speak(error)
            self._die()
        self.core.shutdown()

    def _advance(self) -> bool:
        outputs, computed = self._step() if self.has_work() else ({}, False)
        self.steps += computed
        self._loop.call_soon_threadsafe(self._report_step, outputs)
        return computed

    def _advance_with(self, group: Group) -> bool:
        if self.has_work():
            group.start_wave()
        passes = self.core.num_executed_steps
        computed = self._advance()
        if passes != self.core.num_executed_steps:
            group.passed(self.has_work())
        elif group.is_stepping and self.core.deferred_step is None:  # A pass would overwrite its logits.
            self.core.execute_dummy_batch()
            group.passed(self.has_work())
        return computed

    def _build(self) -> None:
        if self.group:
            self.group.join(self.config.parallel_config)
        startup.enter(startup.LOADING)
        self.core = _Core(self.config, Executor.get_class(self.config), False, self._die)
        self.scheduler = self.core.scheduler
        self.connector: BatonConnector = self.scheduler.connector
        self.connector.requests, self.connector.on_schedule = self.scheduler.requests, self._pin
        # Blocks are shared by Baton's names. vLLM's would cost a hash for every four tokens.
        self.core.request_block_hasher = None
        self.layout = self.connector.ranks[0].layout
        self.footprint = self.layout.footprint(
            self.config.max_concurrent_batches, self.config.num_speculative_tokens
        )
        self.pool = Pool(self.scheduler.kv_cache_manager, self.layout)
        if self.scheduler.kv_cache_config.kv_tp_replicas != len(self.connector.ranks):
            self.core.shutdown()
            raise ValueError(
                "tensor_parallel_size above 1 needs a model whose ranks hold equal caches, as V4's do"
            )

    def _report_step(self, outputs: StepOutputs) -> None:
        """Runs on the event loop, which would log an error and go on with a gap in every stream."""
        try:
            self._on_step(outputs)
        except Exception:
            logger.exception("A step's tokens cannot be delivered")
            self._die()

    def _die(self) -> NoReturn:
        """The ranks step together, so they fail together. Routers see the process end."""
        os._exit(1)

    def _do_chores(self, wait_s: float | None) -> None:
        with suppress(queue.Empty):
            self._chores.append(self._inbox.get(timeout=wait_s))
            while True:
                self._chores.append(self._inbox.get_nowait())
        before = NEVER
        while 0 < len(self._chores) < before:  # One chore can free what another waits for.
            before = len(self._chores)
            self._chores = [chore for chore in self._chores if not chore()]

    def has_work(self) -> bool:
        """Unlike vLLM's own test, false while all requests are paused."""
        return bool(
            len(self.scheduler.requests) > sum(not request.is_finished() for request in self._paused)
            or self.scheduler.finished_req_ids
            or any(step.total_num_scheduled_tokens for _, step, _ in self.core.batch_queue or ())
        )

    def _pin(self) -> None:
        for pinner in self.pinners.copy():
            pinner()

    def _step(self) -> tuple[StepOutputs, bool]:
        outputs, computed = self.core.step_fn()
        self.core.post_step(computed)
        self._pin()
        for request in self._prefill_only:
            if request.status == RequestStatus.RUNNING:
                # vLLM would keep a whole step's window blocks until it schedules the request again.
                self.scheduler.kv_cache_manager.remove_skipped_blocks(request.request_id, settled(request))
                if not request.is_prefill_chunk:
                    self.pause(request)
        return outputs or {}, computed or bool(outputs)
