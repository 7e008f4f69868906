"""Virtual time, and tasks that wait on it as the servers' tasks wait on an event loop."""

import heapq
import itertools
from collections.abc import Callable, Generator
from typing import Any


class Signal:
    """Wakes the one task that waits for it, now or when it comes to wait."""

    def __init__(self) -> None:
        self.is_set = False
        self.waiter: Task | None = None

    def set(self) -> None:
        self.is_set = True
        if self.waiter:
            self.waiter.wake()


# Yields a signal to wait for, or the seconds of a copy, which holds back a cancellation until it ends.
Steps = Generator[Signal | float, None, None]


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()
        # How many more events may run.
        self.budget = 0

    def at(self, time_s: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now_s + delay_s, next(self._order), action, arguments))

    def run(self) -> bool:
        """Returns whether the events ran out before the budget."""
        events = self._events
        while events and self.budget:
            self.budget -= 1
            self.now_s, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        return not events


class Process:
    """While it is frozen, its timers and messages wait in order."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.is_frozen = False
        self._held: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> None:
        self._clock.after(delay_s, self.call, action, *arguments)

    def call(self, action: Callable[..., object], *arguments: Any) -> None:
        if self.is_frozen:
            self._held.append((action, arguments))
        else:
            action(*arguments)

    def thaw(self) -> None:
        self.is_frozen, held, self._held = False, self._held, []
        for action, arguments in held:
            action(*arguments)


class Task:
    def __init__(self, process: Process, steps: Steps, on_end: Callable[[], object] = lambda: None) -> None:
        self._process, self._steps, self._on_end = process, steps, on_end
        self._signal: Signal | None = None
        self.cancelled = False
        process.after(0, self._resume)

    def cancel(self) -> None:
        self.cancelled = True
        self.wake()

    def wake(self) -> None:
        if signal := self._signal:
            self._signal, signal.waiter, signal.is_set = None, None, False
            self._process.after(0, self._resume)

    def _resume(self) -> None:
        wait = None if self.cancelled else next(self._steps, None)
        if wait is None:
            self._steps.close()
            self._on_end()
        elif isinstance(wait, Signal):
            self._signal, wait.waiter = wait, self
            if wait.is_set or self.cancelled:
                self.wake()
        else:
            self._process.after(wait, self._resume)
