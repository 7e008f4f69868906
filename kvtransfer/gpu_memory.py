"""A pool in GPU memory. Its work runs on streams of its own, beside the engine's steps."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from cuda.bindings import runtime

from kvtransfer import network
from kvtransfer.errors import MoveError
from kvtransfer.layout import Span
from kvtransfer.memory import WORD_BYTES, Bytes, checksum_weights

CHUNK_WORDS = 8192


@triton.jit
def _sum_chunk(
    pool: tl.tensor,
    weights: tl.tensor,
    blocks: tl.tensor,
    sums: tl.tensor,
    row_words: tl.tensor,
    chunk_words: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    row = tl.load(blocks + 2 * block)
    offsets = tl.program_id(1) * chunk_words + tl.arange(0, chunk_words)
    inside = offsets < tl.load(blocks + 2 * block + 1)
    words = tl.load(pool + row * row_words + offsets, mask=inside, other=0).to(tl.int64) & 0xFFFFFFFF
    tl.atomic_add(sums + block, tl.sum(words * tl.load(weights + offsets, mask=inside, other=0)))


def _prefer_nearest_cards(device: torch.device) -> None:
    """For the NIXL agent that this process makes next, unless the operator has chosen."""
    gpu: Any = torch.cuda.get_device_properties(device)
    if cards := network.nearest_cards(
        f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    ):
        os.environ.setdefault("UCX_NET_DEVICES", ",".join(cards))


class GpuMemory:
    def __init__(self, rows: torch.Tensor) -> None:
        self.address, self.size_bytes = rows.data_ptr(), rows.nbytes
        self.gpu: int | None = rows.device.index
        self._device = rows.device
        _prefer_nearest_cards(rows.device)
        self._words = rows.view(torch.int32)
        # Two streams, so that a long save does not hold up the checksums of a hand-off.
        self._sums = torch.cuda.Stream(rows.device, priority=-1)
        self._copies = torch.cuda.Stream(rows.device)
        self._order = runtime.cudaMemcpyAttributes()
        self._order.srcAccessOrder = runtime.cudaMemcpySrcAccessOrder.cudaMemcpySrcAccessOrderStream
        with torch.cuda.stream(self._sums):
            self._weights = torch.from_numpy(checksum_weights(rows.shape[1]).view(np.int64)).to(rows.device)
        self.checksums([(0, WORD_BYTES)])  # Compile now rather than under the first request.

    def enter_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def checksums(self, blocks: Sequence[tuple[int, int]]) -> list[int]:
        row_words = self._words.shape[1]
        with torch.cuda.stream(self._sums):
            table = torch.tensor([(row, width // WORD_BYTES) for row, width in blocks], device=self._device)
            sums = torch.zeros(len(blocks), dtype=torch.int64, device=self._device)
            grid = (len(blocks), triton.cdiv(row_words, CHUNK_WORDS))
            _sum_chunk[grid](self._words, self._weights, table, sums, row_words, CHUNK_WORDS)
            return sums.cpu().numpy().view(np.uint64).tolist()

    def pin(self, host: Bytes) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.ctypes.data, host.nbytes, 0))

    def unpin(self, host: Bytes) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(host.ctypes.data))

    def copy(self, host: Bytes, spans: Sequence[Span], outward: bool) -> None:
        """In one call. A call for each span would wait for the engine's thread to let go of the GIL."""
        pool, store = (self.address, self.size_bytes), (host.ctypes.data, host.nbytes)
        (source, readable), (destination, writable) = (pool, store) if outward else (store, pool)
        if any(span.read.stop > readable or span.written.stop > writable for span in spans):
            raise MoveError("a block lies outside its place")
        (error,) = runtime.cudaMemcpyBatchAsync(
            [destination + span.destination for span in spans],
            [source + span.source for span in spans],
            [span.length for span in spans],
            len(spans),
            [self._order],
            [0],
            1,
            self._copies.cuda_stream,
        )
        torch.cuda.check_error(int(error))
        self._copies.synchronize()
