"""What tasks have produced and others may still ask for, within one budget for the executor."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from feedline.pipeline import trees

DEFAULT_CACHE_BYTES = 256 << 20
_BYTES_PER_ENTRY = 200
_ALWAYS_KEPT = 2


class Window:
    def __init__(self) -> None:
        self.elements: dict[int, Any] = {}
        self.digests: dict[int, int] = {}
        """For each position, the digest that follows its element."""


class Cache:
    """The oldest chunk goes first, so a reader that is behind does not hold back the others."""

    def __init__(self, budget: int) -> None:
        self.nbytes = 0
        self._budget = budget
        self._chunks: deque[tuple[Window, Sequence[int], int]] = deque()

    def add(
        self, window: Window, positions: Sequence[int], elements: list[Any], digests: Sequence[int]
    ) -> None:
        if not elements:
            return
        window.elements.update(zip(positions, elements))
        window.digests.update(zip(positions, digests))
        nbytes = trees.total_nbytes(elements) + _BYTES_PER_ENTRY * len(elements)
        self._chunks.append((window, positions, nbytes))
        self.nbytes += nbytes
        while self.nbytes > self._budget and len(self._chunks) > _ALWAYS_KEPT:
            window, positions, nbytes = self._chunks.popleft()
            self.nbytes -= nbytes
            for position in positions:
                window.elements.pop(position, None)
                window.digests.pop(position, None)

    def discard(self, windows: set[Window]) -> None:
        self._chunks = deque(chunk for chunk in self._chunks.copy() if chunk[0] not in windows)
        self.nbytes = sum(chunk[2] for chunk in self._chunks)
