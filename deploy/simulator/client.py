"""What one client sees, and the check of each token that it is given."""

import enum
from dataclasses import dataclass

from deploy.simulator.scenario import Request
from deploy.simulator.world import ViolationError, continuation, next_token


class Outcome(enum.Enum):
    OPEN = enum.auto()
    FINISHED = enum.auto()
    CANCELLED = enum.auto()
    # The queue was full.
    REFUSED = enum.auto()
    TOO_LONG = enum.auto()
    # It came while a role had no worker, or it met one of the dispatcher's two reasons to fail.
    FAILED = enum.auto()
    # Its call broke, and it cannot resume.
    CUT_OFF = enum.auto()


@dataclass(eq=False, slots=True)
class Client:
    number: int
    request: Request
    outcome: Outcome = Outcome.OPEN
    retry_after_s: int = 0
    tokens: int = 0
    last_token: int = 0
    first_token_s: float = 0
    last_token_s: float = 0
    worst_gap_s: float = 0
    is_away: bool = False
    calls: int = 0
    # Those that gave it a token.
    placements: int = 0
    # The decoder and the ticket in its last resume token.
    claim: tuple[str, str] = ("", "")

    @property
    def wait_s(self) -> float:
        """For its first token."""
        return self.first_token_s - self.request.arrival_s

    @property
    def output(self) -> list[int]:
        return continuation(self.number, self.request.prompt_tokens, 0, self.tokens)

    def miss(self, tokens: int) -> None:
        """Its last tokens were still on their way when its call broke."""
        if tokens := min(tokens, max(0, self.tokens - 1)):
            self.tokens -= tokens
            self.last_token = self.output[-1]

    def receive(self, token: int, now_s: float) -> None:
        if token != next_token(self.number, self.request.prompt_tokens + self.tokens, self.last_token):
            raise ViolationError(f"request {self.number} got a wrong token after {self.tokens} right ones")
        if not self.tokens:
            self.first_token_s = now_s
        elif now_s - self.last_token_s > self.worst_gap_s:
            self.worst_gap_s = now_s - self.last_token_s
        self.tokens += 1
        self.last_token, self.last_token_s = token, now_s
