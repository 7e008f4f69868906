"""Files that live in memory and have no name on any disk."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(label: str) -> int:
    """Returns a descriptor. Portable builds of Python, such as uv's, have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
