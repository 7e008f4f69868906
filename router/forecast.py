"""How much a decoder's streams will grow, judged by how long answers have been. No I/O, no clock.

`max_tokens` only caps the forecast: clients set it far above what they get.
"""

from collections.abc import Collection

import numpy as np

from kvtransfer.layout import Footprint
from router.stream import Stream

HISTORY = 1024
# Steps from now at which the pool's use is estimated.
HORIZONS = 256 * 2 ** np.arange(8)[:, None]
# With no history, and beyond its longest answer, an answer is as likely as not to run on for this
# many tokens plus as many as it already has.
PRIOR_TOKENS = 512


class Forecast:
    def __init__(self) -> None:
        self._recent = np.zeros(HISTORY, dtype=np.int64)
        self._observed = 0
        self._sorted = self._recent[:0]

    def observe(self, output_tokens: int) -> None:
        """An answer ended at this length, by itself or because its client had enough."""
        self._recent[self._observed % HISTORY] = output_tokens
        self._observed += 1
        if self._observed < 64 or self._observed % 16 == 0:
            self._sorted = np.sort(self._recent[: self._observed])

    def growth_blocks(self, streams: Collection[Stream], footprint: Footprint) -> int:
        """By how much their expected peak, plus one standard deviation, exceeds what they hold now.

        Streams that end make room for those that go on, so this is far below the sum of their growth.
        """
        if not streams:
            return 0
        table = np.array([(len(s.output), s.prompt_tokens, s.max_tokens) for s in streams])
        output, tokens, limits = table[:, 0], table[:, 0] + table[:, 1], table[:, 2]
        # A stream is at its largest just before its limit, which may lie between two horizons.
        ahead = np.minimum(HORIZONS, limits - tokens)
        alive = self._outlasting(output + ahead - 1) / self._outlasting(output - 1)
        alive *= limits - tokens > HORIZONS // 2
        blocks = (tokens + ahead) / footprint.block_tokens + footprint.window_blocks
        expected = alive * blocks
        peak = (expected.sum(1) + np.sqrt((expected * np.abs(1 - alive) * blocks).sum(1))).max()
        now = tokens.sum() / footprint.block_tokens + len(streams) * footprint.window_blocks
        return max(0, round(peak - now))

    def _outlasting(self, lengths: np.ndarray) -> np.ndarray:
        """In proportion to the chance that an answer is longer than each length."""
        longer = len(self._sorted) - self._sorted.searchsorted(lengths, side="right")
        return longer + PRIOR_TOKENS / (PRIOR_TOKENS + 1 + lengths)
