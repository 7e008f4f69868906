"""The connection between one router and one worker, and what goes wrong on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton.v1 import worker_pb2 as pb
from deploy.simulator.world import World

ECHO_DELAY_S = 0.5


class Start(NamedTuple):
    request: int
    output: list[int]
    tokens: int
    max_tokens: int
    source: str
    predecessor: str
    checkpoint: pb.Checkpoint | None
    adopt: bool
    prefixes: Sequence[pb.Prefix]
    keep: tuple[int, ...]
    cold: bool
    cached_tokens: int


class Command(NamedTuple):
    ticket: str
    # With neither this nor `keep`: cancel.
    start: Start | None = None
    final: bool = False
    keep: int = 0


class Output(NamedTuple):
    ticket: str
    token: int
    finished: bool


@dataclass(slots=True)
class Report:
    outputs: list[Output] = field(default_factory=list)
    events: list[pb.Event] = field(default_factory=list)


class _Direction:
    """Delays messages, and keeps their order."""

    def __init__(self, world: World) -> None:
        self._world, self._last_s = world, 0.0

    def send(self, receive: Callable[..., None], *message: Any) -> None:
        world = self._world
        delay_s = world.scenario.costs.message_s
        if most_s := world.scenario.faults.delay_s:
            delay_s += most_s * world.random.random() ** 4  # Mostly short.
        self._last_s = max(self._last_s, world.clock.now_s + delay_s)
        world.clock.at(self._last_s, receive, *message)


class Link:
    def __init__(
        self,
        world: World,
        on_command: Callable[["Link", Command | None], None],
        on_report: Callable[[Report, pb.Load], None],
        on_loss: Callable[[], None],
        is_current: Callable[[str], bool],
    ) -> None:
        """`on_command` gets None when the connection has ended."""
        self._world, self._faults, self._is_current = world, world.scenario.faults, is_current
        self._on_command, self._on_report, self._on_loss = on_command, on_report, on_loss
        self._down, self._up = _Direction(world), _Direction(world)
        self.is_open = True
        self._told = pb.Load()
        # What the worker has to tell next.
        self.report = Report()

    def command(self, command: Command) -> None:
        self._command(command)
        if command.start and command.start.adopt:  # A worker answers each one, so it must come once.
            return
        if self._world.happens(self._faults.duplicates, "duplicates"):
            self._command(command)
        self._echo(command.ticket, lambda: self._command(command))

    def event(self, event: pb.Event) -> None:
        self.report.events += [event] * (1 + self._world.happens(self._faults.duplicates, "duplicates"))
        self._echo(event.ticket, lambda: self._send(Report(events=[event])))

    def flush(self, load: pb.Load) -> None:
        report = self.report
        if report.outputs or report.events or load != self._told:
            self.report, self._told = Report(), load
            self._send(report)
            if report.outputs and self._faults.echoes:
                self._echo(report.outputs[0].ticket, lambda: self._send(Report(report.outputs[:1])))

    def close(self) -> None:
        """Each side hears of it after all that was already on its way."""
        if self.is_open:
            self.is_open = False
            self._up.send(self._on_loss)
            self._down.send(self._on_command, self, None)

    def _command(self, command: Command) -> None:
        if self.is_open:
            self._down.send(self._on_command, self, command)

    def _send(self, report: Report) -> None:
        if self.is_open:
            self._up.send(self._on_report, report, self._told)

    def _echo(self, ticket: str, send: Callable[[], None]) -> None:
        def echo() -> None:
            if not self._is_current(ticket):
                self._world.counts["echoes"] += 1
                send()

        if self._faults.echoes and self._world.random.random() < self._faults.echoes:
            self._world.clock.after(ECHO_DELAY_S * self._world.random.random(), echo)
