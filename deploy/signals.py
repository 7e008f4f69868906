"""Turns signals into a request to stop, which the supervisor acts on between its steps."""

import signal
import time

# A wrapper such as `uv run` can pass on a signal that this process has also received itself.
_ECHO_S = 1.0


class StopRequest:
    """`requested` asks for a drain. A second signal makes it `urgent`, which skips all waiting."""

    def __init__(self) -> None:
        self._requested_at: float | None = None
        self.urgent = False

    @property
    def requested(self) -> bool:
        return self._requested_at is not None

    def request(self) -> None:
        if self._requested_at is None:
            self._requested_at = time.monotonic()
        elif time.monotonic() - self._requested_at > _ECHO_S:
            self.urgent = True

    def catch_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.request())
