"""A client's stream, as the router's policies see it."""

import enum
from array import array
from dataclasses import dataclass, field
from typing import Any


class Stage(enum.Enum):
    QUEUED = enum.auto()
    # A decoder has been asked for room.
    RESERVING = enum.auto()
    # The prefill worker's token has not arrived.
    PREFILLING = enum.auto()
    DECODING = enum.auto()
    # Its client is not reading, so no worker holds it.
    SUSPENDED = enum.auto()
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
    # The decoder's outputs that overtook the prefill worker's token.
    early: list[Any] = field(default_factory=list)
    # Placements that failed since a decoder last produced a token.
    failures: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + len(self.output)

    @property
    def needs_decoder(self) -> bool:
        """The prefill worker samples one token."""
        return self.tokens + 1 < self.max_tokens
