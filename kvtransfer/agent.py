"""One process's NIXL agent. Its calls block, and any thread may make them."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import nixl
import numpy as np
from numpy.typing import NDArray

from baton.v1.transfer_pb2 import Region
from kvtransfer.errors import MoveError
from kvtransfer.layout import Span

FIRST_POLL_S, SLOWEST_POLL_S = 50e-6, 2e-3
# The progress thread sleeps until there is traffic, or for this long.
PROGRESS_TIMEOUT_US = 100_000


class Agent:
    """Offers one region of memory to peers, and reads from theirs into it."""

    def __init__(self, address: int, size_bytes: int, gpu: int | None = None) -> None:
        self.region = Region(boot_id=uuid.uuid4().hex, address=address, size_bytes=size_bytes, gpu=gpu)
        config = nixl.nixl_agent_config(
            sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW, prog_thread_delay_us=PROGRESS_TIMEOUT_US
        )
        self._nixl = nixl.nixl_agent(self.region.boot_id, config)
        self._nixl.register_memory([(address, size_bytes, self.region.gpu, "")], _kind(self.region))
        self.region.nixl_metadata = self._nixl.get_agent_metadata()

    def connect(self, peer: Region) -> None:
        with _nixl_errors():
            self._nixl.add_remote_agent(peer.nixl_metadata)

    def disconnect(self, peer: Region) -> None:
        with _nixl_errors():
            self._nixl.remove_remote_agent(peer.boot_id)

    def read(self, peer: Region, spans: Sequence[Span]) -> None:
        """Returns or raises only when the transfer has ended: until then a late byte may still land."""
        sources, destinations, lengths = np.array(spans, dtype=np.uint64).T
        with _nixl_errors():
            if not self._nixl.check_remote_metadata(
                peer.boot_id
            ):  # NIXL forgets a peer that it has lost once.
                self.connect(peer)
            handle = self._nixl.initialize_xfer(
                "READ",
                self._descriptors(self.region, destinations, lengths),
                self._descriptors(peer, sources, lengths),
                peer.boot_id,
            )
            try:
                state, started = self._nixl.transfer(handle), time.monotonic()
                while state == "PROC":
                    time.sleep(min(FIRST_POLL_S + (time.monotonic() - started) / 10, SLOWEST_POLL_S))
                    state = self._nixl.check_xfer_state(handle)
            finally:
                handle.release()
        if state != "DONE":
            raise MoveError("NIXL could not complete the transfer")

    def _descriptors(
        self, region: Region, offsets: NDArray[np.uint64], lengths: NDArray[np.uint64]
    ) -> object:
        table = np.column_stack([offsets + region.address, lengths, np.full_like(offsets, region.gpu)])
        return self._nixl.get_xfer_descs(table, _kind(region))


def _kind(region: Region) -> str:
    return "VRAM" if region.HasField("gpu") else "DRAM"


@contextmanager
def _nixl_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no common base.
        raise MoveError(f"{type(error).__name__}: {error}") from error
