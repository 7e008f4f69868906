"""Streams whose placements fail, which may be the cause. No I/O, no clock.

After two failures in a row a stream is on trial: it shares no worker with another that is, so one
that kills its workers takes no other down with it. It also rests before each new placement, ever longer
and for a time of its own, which puts it out of step with the trials of other routers.
"""

import zlib

from router.stream import TRIAL_FAILURES, Stream

MAX_FAILURES = 5
# A placement has not failed "in a row" if it came this far.
SOUND_TOKENS = 16


class Trials:
    def __init__(self) -> None:
        # A dict, for a repeatable order.
        self._placed: dict[Stream, None] = {}
        # Each with the ticks that it has left.
        self._resting: dict[Stream, int] = {}

    def failed(self, stream: Stream, moving: bool) -> int:
        """Its placement has failed, in a move or otherwise. Returns the ticks to rest before the next."""
        stream.failures += 1
        stream.sound_at = len(stream.output) + SOUND_TOKENS
        # Either end of a move may be at fault, or the way between them.
        stream.shuns = (stream.decoder, stream.prefiller)[stream.failures % 2] if moving else ""
        if not stream.on_trial:
            return 0
        stream.checkpoint = None  # That may be the cause.
        least = 4 ** (stream.failures - TRIAL_FAILURES)
        return least + zlib.crc32(stream.ticket.encode()) % (3 * least)

    def placed(self, stream: Stream) -> None:
        if stream.on_trial:
            self._placed[stream] = None

    def advanced(self, stream: Stream) -> None:
        """Its decoder has produced a token."""
        if len(stream.output) >= stream.sound_at:
            stream.failures = 0
            self._placed.pop(stream, None)

    def withdrawn(self, stream: Stream) -> None:
        self._placed.pop(stream, None)
        self._resting.pop(stream, None)

    def taken(self) -> frozenset[str]:
        """The workers that have a stream on trial."""
        return frozenset(w for stream in self._placed for w in (stream.prefiller, stream.decoder) if w)

    def rest(self, stream: Stream, ticks: int) -> None:
        self._resting[stream] = ticks

    def tick(self) -> list[Stream]:
        """Returns those that may be queued again."""
        rested = [stream for stream, ticks in self._resting.items() if ticks <= 1]
        self._resting = {stream: ticks - 1 for stream, ticks in self._resting.items() if ticks > 1}
        return rested
