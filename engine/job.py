"""One placement of one request on a worker."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from baton.v1 import worker_pb2 as pb
from engine.resident import Resident
from engine.session import RouterSession


@dataclass(eq=False)
class Job:
    ticket: str
    start: pb.Start
    # None while it is an orphan.
    session: RouterSession | None
    task: asyncio.Task[None] = field(init=False)
    resident: Resident | None = None
    # Set by the role's policy when the job may take its next step.
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    # This engine has produced a token for it.
    has_stepped: bool = False
    # Its request has finished or been given up, and will not be placed again.
    final: bool = False

    async def wait_for_turn(self) -> None:
        await self.turn.wait()
        self.turn.clear()

    def tell(self, kind: pb.EventKind.ValueType, detail: str = "", **fields: Any) -> None:
        if self.session:
            self.session.event(pb.Event(ticket=self.ticket, kind=kind, detail=detail, **fields))
