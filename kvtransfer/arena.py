"""A store's shared memory. It has no name in any file system, so no crash can leave it behind."""

import os
import uuid
from pathlib import Path

import numpy as np
import psutil

from baton.memory_file import memory_file
from baton.v1.transfer_pb2 import Region
from kvtransfer.errors import MoveError
from kvtransfer.memory import Bytes


def node_id() -> str:
    """Equal for processes that can open each other's files under /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def is_local_store(place: Region) -> bool:
    return place.node == node_id()


def create_arena(size_bytes: int) -> tuple[Bytes, str]:
    """The memory, and the path by which other processes of this node map it."""
    available = psutil.virtual_memory().available
    if size_bytes > available:
        raise ValueError(f"store.bytes is {size_bytes:,}, but this node has {available:,} bytes available")
    descriptor = memory_file(f"baton-store-{uuid.uuid4().hex}")
    os.ftruncate(descriptor, size_bytes)
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return np.memmap(path, mode="r+"), path


def map_arena(store: Region) -> Bytes:
    try:
        return np.memmap(store.path, mode="r+")
    except OSError as error:
        raise MoveError(f"cannot map the store: {error}") from error
