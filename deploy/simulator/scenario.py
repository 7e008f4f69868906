"""What is simulated: a cluster, its requests and its faults."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.config import HealthConfig, Role, RouterConfig
from deploy.simulator.costs import H200, V4_FLASH, Costs
from kvtransfer.layout import Layout
from prefill.policy import WORTH_TOKENS
from router.forecast import Forecast
from router.reuse import FETCH_TOKENS


class Poison(NamedTuple):
    """A worker of these roles dies when it computes any token of the answer after this many."""

    after_tokens: int = 0
    roles: tuple[Role, ...] = ("prefill", "decode")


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
    # From a trace: equal numbers stand for equal blocks. The rest of such a prompt is not kept for others.
    block_ids: Sequence[int] | None = None
    # The client leaves this long after it arrived.
    patience_s: float | None = None
    # After this many tokens, the client reads nothing for this many seconds.
    pause: tuple[int, float] | None = None
    # Its client calls again if its call breaks, which it does this long after it arrived.
    resumable: bool = True
    breaks_s: tuple[float, ...] = ()
    poison: Poison | None = None


class Pool(NamedTuple):
    workers: int
    blocks: int
    max_requests: int = 256


class Kind(enum.Enum):
    CRASH = "lost workers"
    # The decoders of one node, and its store.
    NODE_LOSS = "lost nodes"
    # The engine makes no step, but the worker answers.
    HANG = "hangs"
    # The whole process stops, and its connections stay open.
    FREEZE = "freezes"
    DRAIN = "drains"
    # One router's connection to one worker breaks.
    CUT = "cut links"
    ROUTER_LOSS = "lost routers"


class Incident(NamedTuple):
    time_s: float
    kind: Kind
    role: Role = "decode"
    # Until the victim goes on or is replaced. What stops for longer than `health.kill_s` is killed.
    lasts_s: float = math.inf


@dataclass(frozen=True)
class Faults:
    # The most that a message is delayed. Each connection keeps its order, so connections overtake.
    delay_s: float = 0
    # The chance that a command or an event arrives twice.
    duplicates: float = 0
    # The chance that a message comes again after its ticket has ended, which gRPC itself never does.
    echoes: float = 0
    failed_moves: float = 0
    incidents: Sequence[Incident] = ()
    # How long it takes to replace a worker that was poisoned or killed.
    restart_s: float = 60
    # The most that a client takes to call again.
    recall_s: float = 0.1


@dataclass(frozen=True)
class Scenario:
    requests: Sequence[Request]
    prefill: Pool
    decode: Pool
    # Of each node's store.
    store_rows: int
    # The workers are dealt out to these, decoders first. Each node's checkpoints are copied to the next.
    nodes: int = 1
    routers: int = 1
    router: RouterConfig = field(default_factory=RouterConfig)
    health: HealthConfig = field(default_factory=HealthConfig)
    max_stall_s: float = 1
    checkpoint_tokens: int = 256
    worth_tokens: int = WORTH_TOKENS
    fetch_tokens: int = FETCH_TOKENS
    orphan_s: float = 30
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
