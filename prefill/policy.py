"""Which prompts a prefill worker computes at once, and how they share its steps. No I/O, no clock."""

from collections.abc import Iterable

from baton.v1.worker_pb2 import Prefix
from kvtransfer.layout import Footprint

# A prompt is long while more than this many steps' worth of it is left.
LONG_STEPS = 2
# A prefix is kept, or waited for, if it saves at least this much.
WORTH_TOKENS = 256


def last_boundary(tokens: int, block_tokens: int) -> int:
    """The longest prefix that a prompt can start from, and so the one to keep at its end."""
    return (tokens - 1) // block_tokens * block_tokens


def worth_fetching(prefixes: Iterable[Prefix], held_tokens: int) -> list[Prefix]:
    """Those that are quicker to fetch than to compute from the prefix in the worker's own pool."""
    return [prefix for prefix in prefixes if prefix.position - held_tokens > prefix.cost_tokens]


class PrefillPolicy:
    """Starts a prompt only if all started ones can end in the pool, so none is ever preempted.

    A prompt holds its blocks until the decoder has read them.
    """

    def __init__(self, blocks: int, max_requests: int, footprint: Footprint, batch_tokens: int) -> None:
        """`blocks` leaves out the windows of the tokens in flight, which all prompts share."""
        self._spare, self._max_requests = blocks, max_requests
        self._footprint, self._batch_tokens = footprint, batch_tokens
        self._waiting: dict[str, int] = {}
        self._started: dict[str, int] = {}
        self._left: dict[str, int] = {}

    @property
    def backlog_tokens(self) -> int:
        return sum(self._left.values())

    @property
    def long_tokens(self) -> int:
        """The part of the backlog that a short prompt would pass. None of it, if it could not start."""
        if self._waiting or self._spare < self._footprint.blocks(1):
            return 0
        return sum(left for left in self._left.values() if left > LONG_STEPS * self._batch_tokens)

    @property
    def chunk_tokens(self) -> int:
        """A long prompt leaves half of each step to the others, if there are any. 0: no limit."""
        left = [self._left[ticket] for ticket in self._started if self._left[ticket]]
        return self._batch_tokens // 2 if len(left) > 1 and max(left) > LONG_STEPS * self._batch_tokens else 0

    def add(self, ticket: str, tokens: int, cached_tokens: int = 0) -> None:
        self._waiting[ticket], self._left[ticket] = tokens, max(1, tokens - cached_tokens)

    def computed(self, ticket: str, tokens: int) -> None:
        self._left[ticket] = max(0, self._started[ticket] - tokens)

    def remove(self, ticket: str) -> None:
        del self._left[ticket]
        if self._waiting.pop(ticket, None) is None:
            self._spare += self._footprint.blocks(self._started.pop(ticket))

    def decide(self) -> list[str]:
        """The prompts to start now, in order of arrival."""
        starting = []
        for ticket, tokens in list(self._waiting.items()):
            blocks = self._footprint.blocks(tokens)
            # vLLM has checked at start-up that the longest prompt fits alone.
            if self._started and (blocks > self._spare or len(self._started) == self._max_requests):
                break
            self._started[ticket] = self._waiting.pop(ticket)
            self._spare -= blocks
            starting.append(ticket)
        return starting
