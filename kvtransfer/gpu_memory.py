"""A pool in GPU memory. Its work runs on streams of its own, beside the engine's steps."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from kvtransfer import network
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
        self._bytes, self._words = rows.view(-1), rows.view(torch.int32)
        # Two streams, so that a long save does not hold up the checksums of a hand-off.
        self._sums = torch.cuda.Stream(rows.device, priority=-1)
        self._copies = torch.cuda.Stream(rows.device)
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
        mapped = torch.from_numpy(host)
        source, destination = (self._bytes, mapped) if outward else (mapped, self._bytes)
        # The pool was made in inference mode, which is a property of the thread.
        with torch.inference_mode(), torch.cuda.stream(self._copies):
            for span in spans:
                destination[span.written].copy_(source[span.read], non_blocking=True)
        self._copies.synchronize()
