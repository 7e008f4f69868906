"""vLLM's scheduler in small: requests in order of arrival, a budget of tokens, overlapping steps."""

from collections import deque
from collections.abc import Callable

from deploy.simulator.clock import Process, Signal, Steps
from deploy.simulator.costs import Step
from deploy.simulator.pool import BlockPool, Resident
from deploy.simulator.world import World, next_token

# Each request of a step, with the position that the step takes it to.
Batch = list[tuple[Resident, int]]


class Engine:
    def __init__(
        self,
        world: World,
        name: str,
        process: Process,
        pool: BlockPool,
        cost: Step,
        prefill_only: bool,
        on_step: Callable[[list[Resident]], None],
        on_shortage: Callable[[], None],
    ) -> None:
        """`on_step` gets the requests that have a new token."""
        self._world, self._pool, self._cost, self._prefill_only = world, pool, cost, prefill_only
        self._on_step, self._on_shortage = on_step, on_shortage
        self.running: dict[Resident, None] = {}
        self.chunk_tokens = 0
        self._in_flight = deque[tuple[Batch, float]]()
        self._waiters: list[Signal] = []
        self._name, self._process = name, process
        self.is_hung = self._step_is_held = False

    def run(self, resident: Resident) -> None:
        resident.paused = resident.gone = False
        self.running[resident] = None
        self._changed()

    def pause(self, resident: Resident, pauser: object) -> None:
        """Until every pauser has let it resume, or it leaves."""
        resident.pausers.add(pauser)
        resident.paused = True

    def resume(self, resident: Resident, pauser: object) -> None:
        resident.pausers.discard(pauser)
        if not resident.pausers and resident in self.running:
            self.run(resident)

    def remove(self, resident: Resident) -> None:
        """Free its blocks, after any step that still writes them."""
        resident.gone = True
        resident.departures += 1
        resident.pausers.clear()
        self.running.pop(resident, None)
        if resident.settled == resident.scheduled:
            self._pool.free(resident)
            self._changed()

    def until(self, condition: Callable[[], bool]) -> Steps:
        """Try the condition whenever something may have changed."""
        while self.is_hung or self._process.is_frozen or not condition():
            self._waiters.append(signal := Signal())
            yield signal

    def go_on(self) -> None:
        """After a hang or a freeze."""
        self.is_hung = False
        if self._step_is_held:
            self._step_is_held = False
            self._end_step()
        self._changed()

    def wake_waiters(self) -> None:
        while self._waiters:
            self._waiters.pop(0).set()

    @property
    def is_freeing(self) -> bool:
        return any(resident.gone for batch, _ in self._in_flight for resident, _ in batch)

    def _changed(self) -> None:
        self.wake_waiters()
        if not self._in_flight and not self.is_hung:  # Otherwise its thread is waiting for a step.
            self._advance()

    def _advance(self) -> None:
        world, scenario = self._world, self._world.scenario
        while len(self._in_flight) < scenario.steps_in_flight and self._schedule():
            pass
        if self._in_flight:
            world.stepping_engines += 1
            slowdown = world.stepping_engines if scenario.one_device else 1
            self._process.after(self._in_flight[0][1] * slowdown, self._end_step)

    def _schedule(self) -> bool:
        batch: Batch = []
        budget = batch_tokens = self._world.scenario.batch_tokens
        pairs = 0.0
        self._pool.meter()
        for resident in self.running:
            start = resident.scheduled
            if self._prefill_only:
                count = min(resident.tokens - start, budget, self.chunk_tokens or budget)
            else:
                count = start + 1 < resident.end_tokens
            if resident.paused or not count:
                continue
            if self._pool.grow(resident, start + count):
                batch.append((resident, start + count))
                budget -= count
                pairs += count * (start + count / 2)
            else:
                self._on_shortage()
        if batch:
            self._world.loads[self._name] += batch_tokens - budget
            self._in_flight.append((batch, self._cost.seconds(batch_tokens - budget, pairs)))
        return bool(batch)

    def _end_step(self) -> None:
        if self.is_hung:
            self._step_is_held = True
            return
        self._world.stepping_engines -= 1
        self._world.last_step_s = self._world.clock.now_s
        sampled = []
        for resident, position in self._in_flight[0][0]:
            resident.settled = position
            if resident.gone:
                self.remove(resident)
                continue
            if self._prefill_only:
                self._pool.grow(resident, resident.scheduled)
            if position == resident.tokens:
                resident.last_token = next_token(resident.request, position, resident.last_token)
                resident.tokens += 1
                resident.paused |= self._prefill_only
                sampled.append(resident)
                if resident.tokens == resident.end_tokens:
                    self.remove(resident)
        self._on_step(sampled)
        self._in_flight.popleft()
        self.wake_waiters()
        self._advance()
