"""A pool's bytes: their checksums, and copies to and from memory that this process has mapped.

A block's checksum is the sum, modulo 2**64, of each 32-bit word times its own odd 64-bit weight.
Damage within one word always changes it. Other accidental damage goes unseen about once in 2**32
times at worst. It is no defence against an attacker.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvtransfer.layout import Span

Bytes = NDArray[np.uint8]

WORD_BYTES = 4


class PoolMemory(Protocol):
    """Calls block until their work is done. Any thread may make them after `enter_thread`."""

    address: int
    size_bytes: int
    gpu: int | None

    def enter_thread(self) -> None: ...

    def checksums(self, blocks: Sequence[tuple[int, int]]) -> list[int]:
        """One for each (row, width in bytes)."""

    def pin(self, host: Bytes) -> None:
        """Prepare host memory for `copy`."""

    def unpin(self, host: Bytes) -> None: ...

    def copy(self, host: Bytes, spans: Sequence[Span], outward: bool) -> None: ...


def checksum_weights(row_bytes: int) -> NDArray[np.uint64]:
    """The SplitMix64 sequence, made odd."""
    x = np.arange(1, row_bytes // WORD_BYTES + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))) | np.uint64(1)


class HostMemory:
    gpu: int | None = None

    def __init__(self, rows: Bytes) -> None:
        self.address, self.size_bytes = rows.ctypes.data, rows.nbytes
        self._rows = rows
        self._weights = checksum_weights(rows.shape[1])

    def enter_thread(self) -> None:
        pass

    def checksums(self, blocks: Sequence[tuple[int, int]]) -> list[int]:
        words = (self._rows[row, :width].view(np.uint32) for row, width in blocks)
        return [int(np.einsum("i,i", block, self._weights[: len(block)])) for block in words]

    def pin(self, host: Bytes) -> None:
        pass

    def unpin(self, host: Bytes) -> None:
        pass

    def copy(self, host: Bytes, spans: Sequence[Span], outward: bool) -> None:
        pool = self._rows.reshape(-1)
        source, destination = (pool, host) if outward else (host, pool)
        for span in spans:
            destination[span.written] = source[span.read]
