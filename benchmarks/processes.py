"""Starts programs on loopback, each with a log file, and stops them with all their descendants."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
STOP_GRACE_S = 8

_LOCAL_ONLY = {
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "RAY_ADDRESS": "local",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PYTHONUNBUFFERED": "1",
}
_given_ports: set[int] = set()


def script(name: str) -> str:
    """Finds an installed command, beside this interpreter or else on PATH."""
    if found := shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name):
        return found
    raise FileNotFoundError(f"`{name}` is neither beside {sys.executable} nor on PATH")


def free_port() -> int:
    """An engine binds its port minutes later, so this avoids the range that the kernel hands out."""
    for port in range(20_000 + os.getpid() % 1_000 * 10, 32_768):
        if port not in _given_ports:
            with suppress(OSError), socket.socket() as probe:
                probe.bind((LOOPBACK, port))
                _given_ports.add(port)
                return port
    raise OSError("no free port")


class Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.log = log
        with log.open("a") as output:
            self._popen = subprocess.Popen(
                command,
                env={**os.environ, **_LOCAL_ONLY, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._stopped = False

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    def check(self) -> None:
        if self.exit_code is not None:
            raise ChildProcessError(f"{self.log.stem} exited with code {self.exit_code}")

    async def stop(self) -> None:
        """Asks first, then kills. Returns when the processes have ended and their GPU memory is free."""
        if self._stopped:
            return
        family = []
        if self.exit_code is None:
            with suppress(psutil.NoSuchProcess):
                leader = psutil.Process(self._popen.pid)
                family = [leader, *leader.children(recursive=True)]
                leader.terminate()
        await _wait_for_end(family)
        with suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        for member in family:  # Ray's workers have process groups of their own.
            with suppress(psutil.NoSuchProcess):
                member.kill()
        await _wait_for_end(family)
        self._popen.poll()
        self._stopped = True


async def _wait_for_end(processes: Sequence[psutil.Process]) -> None:
    give_up_s = time.monotonic() + STOP_GRACE_S
    while any(map(_is_alive, processes)) and time.monotonic() < give_up_s:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


def _is_alive(process: psutil.Process) -> bool:
    """A process shows as a zombie once its main thread has ended, though the others may hold memory."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    except psutil.NoSuchProcess:
        return False
