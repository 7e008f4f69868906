"""A client's stream, as the router's policies see it."""

import enum
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.v1.worker_pb2 import Checkpoint

TRIAL_FAILURES = 2


class Stage(enum.Enum):
    QUEUED = enum.auto()
    # A decoder has been asked for room.
    RESERVING = enum.auto()
    # The prefill worker's token has not arrived.
    PREFILLING = enum.auto()
    # Its decoder has been asked to hand it over. Tokens may still be on their way to an earlier call.
    ADOPTING = enum.auto()
    DECODING = enum.auto()
    # Its client is not reading, so no worker holds it.
    SUSPENDED = enum.auto()
    # It is on trial, and waits outside the queue.
    RESTING = enum.auto()
    ENDED = enum.auto()


@dataclass(eq=False, slots=True)
class Stream:
    id: str
    prompt_tokens: int
    # Prompt and output together.
    max_tokens: int
    arrival_s: float
    priority: int = 0
    tenant: str = ""
    # Of the body blocks that its prefill could skip.
    names: Sequence[bytes] = ()
    stage: Stage = Stage.QUEUED
    # A decoder has granted it room. From then on it is never refused.
    admitted: bool = False
    # All that the client has been given.
    output: "array[int]" = field(default_factory=lambda: array("I"))
    # Counts its placements. Each has a ticket of its own, so news of an earlier one finds nothing.
    epoch: int = 0
    ticket: str = ""
    prefiller: str = ""
    decoder: str = ""
    # The decoder's outputs that overtook the prefill worker's token, or its own grant of an adoption.
    early: list[Any] = field(default_factory=list)
    # Its present decoder has produced a token.
    has_stepped: bool = False
    checkpoint: Checkpoint | None = None
    # The longest prefix that some places hold.
    cached_tokens: int = 0
    holders: Sequence[str] = ()
    # The longest that an earlier prompt had, and where that one was decoded.
    seen_blocks: int = 0
    last_decoder: str = ""
    # Where its prefill worker should keep a prefix.
    keep: tuple[int, ...] = ()
    # Placements that failed in a row, the length of output that ends the row, and a worker to try without.
    failures: int = 0
    sound_at: int = 0
    shuns: str = ""
    # When what it waits for is due: its decoder's first token, or another migration.
    due_tick: int = 0

    def next_ticket(self) -> str:
        self.epoch += 1
        return f"{self.id}.{self.epoch}"

    @property
    def on_trial(self) -> bool:
        return self.failures >= TRIAL_FAILURES

    @property
    def prefill_tokens(self) -> int:
        """What a prefill worker would have to compute."""
        return max(1, self.tokens - self.skipped_tokens)

    @property
    def skipped_tokens(self) -> int:
        return max(self.cached_tokens, self.checkpoint.position if self.checkpoint else 0)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + len(self.output)

    @property
    def needs_decoder(self) -> bool:
        """The prefill worker samples one token."""
        return self.tokens + 1 < self.max_tokens
