"""Files that are on no disk, for a key or for output that must be kept while the disks are full."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    """Returns the descriptor. conda's builds of Python have no `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd
