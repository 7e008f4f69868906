"""One placement of one request on a worker. Mirrors `engine.job`."""

from dataclasses import dataclass, field
from typing import Any

from baton.v1 import worker_pb2 as pb
from deploy.simulator.clock import Signal, Task
from deploy.simulator.link import Link, Start
from deploy.simulator.pool import Resident


@dataclass(eq=False)
class Job:
    ticket: str
    start: Start
    # None while it is an orphan.
    link: Link | None
    resident: Resident
    task: Task = field(init=False)
    turn: Signal = field(default_factory=Signal)
    has_stepped: bool = False
    failed: bool = False
    final: bool = False
    # Where its prefill began.
    origin: int = 0
    # The positions at which it has yet to keep a prefix.
    keep: set[int] = field(default_factory=set)

    def tell(self, kind: pb.EventKind.ValueType, **fields: Any) -> None:
        if self.link:
            self.link.event(pb.Event(ticket=self.ticket, kind=kind, **fields))
