"""Data-parallel ranks that share their experts, and so must run every forward pass together.

A wave is a run of passes. Any rank that has work starts one, through a queue for each rank at their
rendezvous. Ranks with nothing to compute run empty passes, until all agree that none has work.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
from torch.distributed import DistError
from vllm.config import ParallelConfig
from vllm.distributed.utils import create_tcp_store

from baton import startup
from engine import plugin

logger = logging.getLogger(__name__)

_DRAIN = b"drain"
_FOR_EVER = timedelta(days=3650)


class Group:
    def __init__(self, rendezvous: startup.Rendezvous, size: int, host: str) -> None:
        """Blocks until every rank has come."""
        self._rank, self._size, self._gpus = rendezvous.rank, size, rendezvous.gpus
        self._host, _, port = rendezvous.address.rpartition(":")
        self._port = int(port)
        self._wave = self._passes = 0
        self._is_draining = self._is_leaving = False
        # When the present pass began. 0 between waves.
        self._pass_s = 0.0
        plugin.enable()
        _name_interface(host)
        startup.enter("waiting for the other ranks of its group")
        self._store = create_tcp_store(
            self._host, self._port, rendezvous.listener, is_master=not self._rank, timeout=_FOR_EVER
        )
        self._meet("start", _FOR_EVER)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"data_parallel_rank": self._rank, "data_parallel_address": self._host}

    @property
    def is_stepping(self) -> bool:
        return bool(self._pass_s)

    @property
    def waited_s(self) -> float:
        """How long the present pass has taken. Any thread may read this."""
        return time.monotonic() - began_s if (began_s := self._pass_s) else 0

    def join(self, parallel: ParallelConfig) -> None:
        """Before the engine is built, whose processes then find each other here too."""
        parallel._coord_store_port, parallel.data_parallel_rank_local = self._port, 0
        if self._gpus:
            from vllm.platforms import current_platform

            to_id = current_platform.device_control_id_to_physical_device_id
            parallel.assigned_physical_gpu_ids = list(map(to_id, self._gpus))
        self._parallel, self._votes = parallel, parallel.stateless_init_dp_group()

    def listen(self, submit: Callable[[Callable[[], object]], None]) -> None:
        """`submit` runs its argument on the engine's thread."""
        threading.Thread(target=self._listen, args=(submit,), name="group", daemon=True).start()

    def drain(self) -> None:
        """Have the other ranks drain too."""
        if not self._is_draining:
            with suppress(DistError):
                self._tell_others(_DRAIN)

    def leave(self, timeout_s: float) -> None:
        """Waits for the others to leave too, since they need this rank's experts until then."""
        self._is_leaving = True
        with suppress(DistError):
            self._meet("end", timedelta(seconds=timeout_s))

    # On the engine's thread.

    def start_wave(self) -> None:
        if not self.is_stepping:
            self._tell_others(str(self._wave).encode())
            self._enter(self._wave)

    def passed(self, has_work: bool) -> None:
        """After each forward pass. A vote costs a round trip, so most passes go without."""
        self._passes += 1
        is_due = self._passes == 1 or not self._passes % self._parallel.dp_sync_interval
        if is_due and not ParallelConfig.has_unfinished_dp(self._votes, has_work):
            self._wave, self._passes, self._pass_s = self._wave + 1, 0, 0
        else:
            self._pass_s = time.monotonic()

    def _enter(self, wave: int) -> None:
        if wave == self._wave and not self.is_stepping:
            self._pass_s = time.monotonic()

    def _listen(self, submit: Callable[[Callable[[], object]], None]) -> None:
        try:
            inbox = create_tcp_store(self._host, self._port, is_master=False, timeout=_FOR_EVER)
            while True:
                if (message := inbox.queue_pop(f"inbox/{self._rank}")) != _DRAIN:
                    submit(lambda wave=int(message): self._enter(wave))  # type: ignore[misc]
                elif not self._is_draining:
                    self._is_draining = True
                    os.kill(os.getpid(), signal.SIGTERM)
        except DistError as error:
            if not self._is_leaving:
                logger.exception("The group has lost its rank 0")
                startup.let_the_cause_speak(error)
                os._exit(1)

    def _tell_others(self, message: bytes) -> None:
        for rank in range(self._size):
            if rank != self._rank:
                self._store.queue_push(f"inbox/{rank}", message)

    def _meet(self, occasion: str, timeout: timedelta) -> None:
        # A wait holds its connection, and the engine's thread may need the usual one.
        store = create_tcp_store(self._host, self._port, is_master=False, timeout=timeout)
        store.set(f"{occasion}/{self._rank}", b"")
        store.wait([f"{occasion}/{rank}" for rank in range(self._size)], timeout)


def _name_interface(host: str) -> None:
    """Gloo would use the host name's address, which is often loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == host for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
