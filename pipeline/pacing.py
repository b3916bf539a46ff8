"""How many elements to move at once, and how often to save a state. Neither changes the output."""

import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from feedline.pipeline import rows
from feedline.pipeline.rows import Items

T = TypeVar("T")

MAX_CHUNK = 4096
CHUNK_SECONDS = 0.02
_FEW, _PATIENT_SECONDS = 8, 0.1
"""A chunk costs up to a millisecond when the caches are cold. So on a worker, where nobody waits
for just one, it may take longer to reach a few slow elements."""
CHUNK_BYTES = 4 << 20
MARK_SECONDS = 0.01
_GROWTH = 4
_MAX_SAVING_SHARE = 0.05

# Until glibc has seen one large block freed, it gives memory back to the kernel so eagerly that
# every chunk must fault its pages in again. This block is never touched, and so takes no memory.
np.empty(30 << 20, np.uint8)


class Pacer:
    """Finds a chunk size that is quick to compute and small in memory."""

    def __init__(self, size: int = 1, *, patient: bool = False) -> None:
        self.size = size
        self._patient = patient
        self._began = 0.0

    def begin(self) -> None:
        self._began = time.perf_counter()

    def end(self, asked: int, elements: Items) -> None:
        """Learns from a read that asked for `asked` and gave `elements`."""
        rate = asked / max(time.perf_counter() - self._began, 1e-9)
        fits = rate * CHUNK_SECONDS
        if self._patient:
            fits = max(fits, min(rate * _PATIENT_SECONDS, _FEW))
        if elements:
            each = max(rows.nbytes(elements[:1]), rows.nbytes(elements[-1:]))
            fits = min(fits, CHUNK_BYTES / each)
        self.size = max(1, int(min(fits, max(self.size, asked * _GROWTH), MAX_CHUNK)))


class MarkTimer:
    """Spaces out saves, so that replays are short and a large state is not saved all the time."""

    def __init__(self) -> None:
        self._next = 0.0

    def due(self) -> bool:
        return time.perf_counter() >= self._next

    def run(self, save: Callable[[], T]) -> T:
        began = time.perf_counter()
        state = save()
        now = time.perf_counter()
        if MARK_SECONDS:
            self._next = now + max(MARK_SECONDS, (now - began) / _MAX_SAVING_SHARE)
        return state
