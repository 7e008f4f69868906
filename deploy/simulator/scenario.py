"""What is simulated: a cluster, its requests and its faults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.config import Role, RouterConfig
from deploy.simulator.costs import H200, V4_FLASH, Costs
from kvtransfer.layout import Layout
from router.forecast import Forecast


@dataclass(frozen=True, slots=True)
class Request:
    arrival_s: float
    prompt_tokens: int
    # Where the answer ends. No policy is told.
    output_tokens: int
    # The client's limit. Unset: as much as the cluster allows.
    max_output_tokens: int | None = None
    tenant: str = ""
    priority: int = 0
    # How many of its first tokens are those of every other prompt.
    shared_tokens: int = 0
    # The client leaves this long after it arrived.
    patience_s: float | None = None
    # After this many tokens, the client reads nothing for this many seconds.
    pause: tuple[int, float] | None = None


class Pool(NamedTuple):
    workers: int
    blocks: int
    max_requests: int = 256


class Loss(NamedTuple):
    time_s: float
    role: Role
    # Unset: never.
    replaced_after_s: float | None = None


@dataclass(frozen=True)
class Faults:
    # The most that a message is delayed. Each connection keeps its order, so connections overtake.
    delay_s: float = 0
    # The chance that a command or an event arrives twice.
    duplicates: float = 0
    # The chance that a message comes again after its ticket has ended, which gRPC itself never does.
    echoes: float = 0
    failed_moves: float = 0
    losses: Sequence[Loss] = ()


@dataclass(frozen=True)
class Scenario:
    requests: Sequence[Request]
    prefill: Pool
    decode: Pool
    # Of the one store that all decoders share.
    store_rows: int
    routers: int = 1
    router: RouterConfig = field(default_factory=RouterConfig)
    max_stall_s: float = 1
    batch_tokens: int = 8192
    steps_in_flight: int = 2
    # All engines take turns on one device.
    one_device: bool = False
    layout: Layout = V4_FLASH
    costs: Costs = H200
    forecast: Callable[[], Forecast] = Forecast
    # The lengths of answers that the routers saw before the first request.
    history: Sequence[int] = ()
    faults: Faults = Faults()
    # Whether a stall beyond `max_stall_s` is a violation. Enough load outruns any store's bandwidth.
    check_stalls: bool = True
    seed: int = 0
