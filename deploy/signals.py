"""Turns signals into a request to stop, which the supervisor acts on between its steps."""

import signal
import time

# A wrapper such as `uv run` can pass on a signal that this process has also received itself.
_ECHO_S = 1.0


class StopRequest:
    """`requested` asks for a drain. A second signal makes it `urgent`, which skips all waiting."""

    def __init__(self) -> None:
        self.requested = False
        self.urgent = False
        self._signalled_at: float | None = None

    def request(self) -> None:
        self.requested = True

    def catch_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.request()
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        elif time.monotonic() - self._signalled_at > _ECHO_S:
            self.urgent = True
