"""The order of a run. A stage's systems start and warm up side by side, then are measured one at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import machine
from processes import Process
from report import Report, Result, describe, tails
from scenarios import SCENARIOS, Scenario, warm_up
from system import Rig, System
from system_baton import Baton
from system_combined import Combined
from system_stock import Server, Stock, engine_arguments
from workloads import Workloads

SYSTEMS = ("baton", "stock", "stock-tuned", "combined")

_CHECK_LINES = 40


@dataclass(frozen=True)
class Stage:
    systems: Sequence[str]
    scenarios: Sequence[str]


@dataclass(frozen=True)
class Plan:
    stages: Sequence[Stage]
    seed: int
    baton_engine: Mapping[str, Any]
    check: str | None
    start_timeout_s: float
    scenario_timeout_s: float
    end_s: float  # on the monotonic clock


class Run:
    def __init__(self, plan: Plan, rig: Rig, report: Report) -> None:
        self._plan = plan
        self._rig = rig
        self._report = report
        self._stock_prefill = Server("stock-prefill", rig, engine_arguments(rig.profile, "prefill"))

    async def all_stages(self) -> None:
        stages = [[self._system(name) for name in stage.systems] for stage in self._plan.stages]
        try:
            for stage, systems, following in zip(self._plan.stages, stages, [*stages[1:], []], strict=True):
                await self._stage(systems, stage.scenarios)
                await self._stop(systems, keep_prefill=any(isinstance(each, Stock) for each in following))
        finally:
            await self._stop([system for systems in stages for system in systems], keep_prefill=False)

    async def _stop(self, systems: Sequence[System], *, keep_prefill: bool) -> None:
        running: list[System | Server] = [*systems] if keep_prefill else [*systems, self._stock_prefill]
        await asyncio.gather(*(each.stop() for each in running))
        self._report.flush([log for system in systems for log in system.logs()])

    def _system(self, name: str) -> System:
        if name == "baton":
            return Baton(self._rig, self._plan.baton_engine)
        if name == "combined":
            return Combined(self._rig)
        return Stock(name, self._rig, self._stock_prefill, tuned=name == "stock-tuned")

    async def _stage(self, systems: Sequence[System], scenarios: Sequence[str]) -> None:
        started = await asyncio.gather(*map(self._bring_up, systems))
        ready = [system for system, is_up in zip(systems, started, strict=True) if is_up]
        for system in ready:
            if isinstance(system, Baton) and self._plan.check:
                await self._check(system, self._plan.check)
        # Scenario by scenario, so that a run which meets its deadline leaves whole comparisons.
        for index, entry in enumerate(scenarios):
            name, _, only = entry.partition("@")
            repeat = scenarios[: index + 1].count(entry)
            for system in ready:
                if only in ("", system.name):
                    await self._measure(system, name if repeat == 1 else f"{name} {repeat}", SCENARIOS[name])

    def _too_late(self, label: str, system: System) -> bool:
        if self._left_s() > 0:
            return False
        self._report.add(Result(label, system.name, error="not run: the deadline had passed"))
        return True

    async def _bring_up(self, system: System) -> bool:
        if self._too_late("start-up", system):
            return False
        async with self._step("start-up", system, self._plan.start_timeout_s) as result:
            began_s = time.monotonic()
            await system.start()
            result.figures["ready, s"] = time.monotonic() - began_s
        if result.error:
            await system.stop()
            return False
        async with self._step("warm-up", system, self._plan.scenario_timeout_s) as result:
            began_s = time.monotonic()
            await warm_up(system, self._workloads("warm-up"), result)
            result.figures["duration, s"] = time.monotonic() - began_s
            result.figures["GPU memory in use, GiB"] = machine.gpu_used_gib()
        return True

    async def _measure(self, system: System, label: str, scenario: Scenario) -> None:
        if self._too_late(label, system):
            return
        async with self._step(label, system, self._plan.scenario_timeout_s) as result:
            system.check()
            await scenario(system, self._workloads(label), result)

    async def _check(self, baton: Baton, command: str) -> None:
        if self._too_late("check", baton):
            return
        log = self._rig.scratch / "check.log"
        async with self._step("check", baton, float("inf")) as result:
            addresses = {"BATON_GRPC": baton.grpc_address, "BATON_HTTP": baton.http_address}
            process = Process(["bash", "-c", command], addresses, log)
            try:
                while process.exit_code is None:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            finally:
                await process.stop()
                result.log_tail = tails([log], _CHECK_LINES)
                self._report.flush([log])
            result.figures["exit code"] = process.exit_code
            if process.exit_code:
                process.check()

    @asynccontextmanager
    async def _step(self, label: str, system: System, timeout_s: float) -> AsyncIterator[Result]:
        """Bounds the block's time and reports its result. A failure goes no further than the report."""
        result = Result(label, system.name)
        left_s = self._left_s()
        limit = asyncio.timeout(min(timeout_s, left_s))
        try:
            async with limit:
                yield result
        except Exception as error:
            late = "the run met its deadline" if left_s < timeout_s else f"not done in {timeout_s:g} s"
            result.error = late if limit.expired() else describe(error)
        self._report.add(result, system.logs())

    def _workloads(self, label: str) -> Workloads:
        return Workloads(self._rig.profile, f"{self._plan.seed} {label}")

    def _left_s(self) -> float:
        return self._plan.end_s - time.monotonic()
