"""How much a decoder's streams will grow, judged by how long answers have been. No I/O, no clock.

`max_tokens` only caps the forecast: clients set it far above what they get.
"""

import struct
from collections.abc import Iterable

import numpy as np

from kvtransfer.layout import Footprint
from router.stream import Stream

HISTORY = 1024
# Once this many answers are known, the chances are worked out again only after as many more.
REFIT_ANSWERS = 256
# With no history, and beyond its longest answer, an answer is as likely as not to run on for this
# many tokens plus as many as it already has.
PRIOR_TOKENS = 512

# Periods to come, in steps from now. A stream that lives to the start of one counts with its size at
# the end. The first is this moment; a decoder itself keeps room for the steps before the second.
_EDGES = np.round(256 * 2 ** (np.arange(22) / 3))
_STARTS, _ENDS = (np.vstack([0, *edges], dtype=np.float32) for edges in (_EDGES[:-1], _EDGES[1:]))
# Lengths so far, to which those of running answers are rounded down.
_AGES = np.unique(np.round(2 ** (np.arange(137) / 8))).astype(np.float32) - 1


class Forecast:
    def __init__(self) -> None:
        self._recent = np.zeros(HISTORY)
        self._observed = 0
        # By period and age, the chance that an answer is still running.
        self._chances: np.ndarray | None = None

    def observe(self, output_tokens: int) -> None:
        """An answer ended at this length, by itself or because its client had enough."""
        self._recent[self._observed % HISTORY] = output_tokens
        self._observed += 1
        if self._observed < REFIT_ANSWERS or not self._observed % REFIT_ANSWERS:
            self._chances = None

    def growth_blocks(self, streams: Iterable[Stream], footprint: Footprint) -> int:
        """By how much their expected peak, plus one standard deviation, exceeds what they hold now.

        Streams that end make room for those that go on, so this is far below the sum of their growth.
        """
        if self._chances is None:
            self._chances = self._fit()
        cells: list[int] = []
        for stream in streams:
            cells += len(stream.output), stream.prompt_tokens, stream.max_tokens
        # This is most of a placement's time, which goes by the number of numpy's calls.
        table = np.frombuffer(struct.pack(f"{len(cells)}q", *cells), np.int64).astype(np.float32)
        output, limit = table[::3], table[2::3]
        tokens = table[1::3] + output
        left = limit - tokens
        # Rows are periods, and columns streams.
        blocks = np.minimum(left, _ENDS)
        blocks += tokens
        blocks /= footprint.block_tokens
        np.ceil(blocks, out=blocks)
        blocks += footprint.window_blocks
        blocks *= left > _STARTS
        expected = self._chances.take(_AGES[1:].searchsorted(output, "right"), 1)
        expected *= blocks
        each = np.ones(len(tokens), np.float32)  # A product with it is the quickest sum.
        most = blocks.dot(each)
        blocks -= expected
        sizes = np.minimum(expected.dot(each) + np.sqrt(np.vecdot(expected, blocks)), most).tolist()
        return round(max(sizes) - sizes[0])

    def _fit(self) -> np.ndarray:
        history = np.sort(self._recent[: self._observed])
        lengths = _AGES + _STARTS
        longer = len(history) - history.searchsorted(lengths, side="right")
        weights = longer + PRIOR_TOKENS / (PRIOR_TOKENS + lengths)
        return (weights / weights[0]).astype(np.float32)
