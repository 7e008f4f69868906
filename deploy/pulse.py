"""The two halves of the supervisor's one call to a member. Each says how things are, so any may be lost."""

from dataclasses import dataclass, field

from baton.registry import Ledger, Membership, Order, State


@dataclass(frozen=True)
class Brief:
    # Whether all that a starting member needs is there: a worker's store, or a router's workers.
    may_serve: bool = False
    leave: bool = False
    # For a worker: the addresses of its node's store and of another node's.
    stores: tuple[str | None, str | None] = (None, None)
    rendezvous: str = ""
    # For a router.
    membership: Membership | None = None
    ledgers: list[Ledger] = field(default_factory=list)


@dataclass
class Pulse:
    state: State
    pid: int
    # Why it could not start.
    error: str | None = None
    # A long phase of its start.
    phase: str = ""
    # A worker's or a store's.
    address: str = ""
    stalled_s: float = 0
    rendezvous: str = ""
    # A router's.
    ports: tuple[int, int] | None = None
    orders: list[Order] = field(default_factory=list)
    running: dict[str, int] = field(default_factory=dict)
    ledger: Ledger | None = None
    shutdown_requested: bool = False
