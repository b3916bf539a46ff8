"""Files in memory that have no name, which Linux offers.

This calls the C library, because conda's builds of Python have no `os.memfd_create`.
"""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1

AVAILABLE = hasattr(_libc, "memfd_create")


def create(label: str) -> int:
    descriptor: int = _libc.memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
