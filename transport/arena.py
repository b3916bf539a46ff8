"""Shared memory between one executor and one consumer. It is anonymous, so no crash leaves any."""

import bisect
import contextlib
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable

import numpy as np

from feedline.transport import memfd
from feedline.transport.buffers import Bytes

ARENA_BYTES = 8 << 30
"""Address space only: a page takes memory once it is written."""

_POOLED_BYTES = 512 << 20
"""At most this much is kept for reuse, which is ten times as fast as fresh ones."""


def _pages(size: int) -> int:
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE


def _release(memory: mmap.mmap, start: int, stop: int) -> None:
    if start < stop:
        with contextlib.suppress(OSError):  # Some sandboxes cannot; the memory goes with the arena.
            memory.madvise(mmap.MADV_REMOVE, start, stop - start)


class Arena:
    """The executor's side. The lowest free slot is used, so the same few pages go round."""

    def __init__(self) -> None:
        self.descriptor = memfd.create("feedline")
        try:
            os.ftruncate(self.descriptor, ARENA_BYTES)
            self.memory = mmap.mmap(self.descriptor, ARENA_BYTES)
        except OSError:
            os.close(self.descriptor)
            raise
        self._lock = threading.Lock()
        self._free = [(0, ARENA_BYTES)]
        self._used: dict[int, int] = {}

    def allocate(self, sizes: Iterable[int]) -> list[int] | None:
        """An offset for each size, or None if they do not all fit."""
        offsets: list[int] = []
        for size in map(_pages, sizes):
            with self._lock:
                index = next((i for i, (a, b) in enumerate(self._free) if b - a >= size), None)
                if index is not None:
                    start, stop = self._free[index]
                    self._free[index : index + 1] = [(start + size, stop)] * (start + size < stop)
                    self._used[start] = start + size
                    offsets.append(start)
            if index is None:
                self.free(offsets)
                return None
        return offsets

    def free(self, offsets: Iterable[int], pooled: int = _POOLED_BYTES) -> None:
        pooled = _pages(min(pooled, _POOLED_BYTES))
        with self._lock:
            for start in offsets:
                if start not in self._used:
                    continue
                stop = self._used.pop(start)
                _release(self.memory, max(start, pooled), stop)
                index = bisect.bisect(self._free, (start, stop))
                if index < len(self._free) and self._free[index][0] == stop:
                    stop = self._free.pop(index)[1]
                if index and self._free[index - 1][1] == start:
                    index -= 1
                    start = self._free.pop(index)[0]
                self._free.insert(index, (start, stop))


class ArenaView:
    """The consumer's side. A slot is free once nothing refers to the array that was made of it."""

    def __init__(self, descriptor: int) -> None:
        try:
            self._memory = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
        self._pid = os.getpid()
        self._held: dict[int, int] = {}
        self._freed: deque[int] = deque()
        self._closed = False

    def array(self, offset: int, size: int) -> Bytes:
        root = np.frombuffer(self._memory, np.uint8, size, offset)
        self._held[offset] = offset + _pages(size)
        weakref.finalize(root, self._let_go, offset).atexit = False
        return root

    def _let_go(self, offset: int) -> None:
        stop = self._held.pop(offset)
        # The executor hears of it only with the next read, which is too late for a huge array.
        unwanted = self._closed or stop - offset > _POOLED_BYTES // 2
        if unwanted and os.getpid() == self._pid:  # A forked child shares pages with its parent.
            _release(self._memory, offset, stop)
        if not self._closed:
            self._freed.append(offset)

    def freed(self) -> list[int]:
        return [self._freed.popleft() for _ in range(len(self._freed))]

    def close(self) -> None:
        """Gives back every page but those of the arrays that the user still holds."""
        self._closed = True
        start = 0
        for offset, stop in sorted(self._held.copy().items()):
            _release(self._memory, start, offset)
            start = stop
        _release(self._memory, start, len(self._memory))
