"""Memory for arrays that arrive over a socket. Fresh pages would cost as much as receiving."""

import contextlib
import weakref
from collections import deque

import numpy as np

from feedline.transport.buffers import Bytes

_SMALLEST = 1 << 20
_POOLED_BYTES = 64 << 20

_spare: deque[Bytes] = deque()
"""Blocks that no array uses any more, the latest first."""


def array(size: int) -> Bytes:
    """Its memory is used again once nothing refers to it."""
    if not _SMALLEST <= size <= _POOLED_BYTES:
        return np.empty(size, np.uint8)
    block = _fitting(size)
    root = np.frombuffer(block.data, np.uint8, size)
    weakref.finalize(root, _give_back, block).atexit = False
    return root


def _fitting(size: int) -> Bytes:
    for _ in range(len(_spare)):
        try:
            block = _spare.popleft()
        except IndexError:  # Blocks come back, and old ones go, on any thread.
            break
        if size <= len(block) <= size * 1.25:
            return block
        _spare.append(block)
    return np.empty(size, np.uint8)


def _give_back(block: Bytes) -> None:
    _spare.appendleft(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _spare.copy())) > _POOLED_BYTES:
            _spare.pop()
