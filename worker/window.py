"""What tasks have produced and others may still ask for, within one budget for the executor."""

import bisect
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from feedline.pipeline import rows
from feedline.pipeline.chunk import Positions, as_array, compact, end_of, take
from feedline.pipeline.keys import Hashes, Ints
from feedline.pipeline.rows import Items

DEFAULT_CACHE_BYTES = 256 << 20
_BYTES_PER_ELEMENT = 32
_BYTES_PER_CHUNK = 600
_ALWAYS_KEPT = 2
_first = attrgetter("first")

Found = list[tuple[Ints, Items]]
"""Elements, with their places among the positions that were asked for."""


@dataclass(eq=False, slots=True)
class _Kept:
    first: int
    positions: Positions
    items: Items
    digests: Hashes | None
    """For each position, the digest that follows its element."""


class Window:
    """Whole chunks, by their first positions. They may overlap."""

    def __init__(self) -> None:
        self.chunks: list[_Kept] = []
        self.widest = 0

    def _near(self, start: int, stop: int) -> list[_Kept]:
        begin = bisect.bisect_right(self.chunks, start - self.widest, key=_first)
        candidates = self.chunks[begin : bisect.bisect_left(self.chunks, stop, key=_first)]
        return [kept for kept in candidates if kept.positions[-1] >= start]

    def lookup(self, positions: Positions) -> tuple[Found, Positions]:
        """What it has of `positions`, and the positions that it lacks."""
        near = self._near(int(positions[0]), end_of(positions)) if len(positions) else []
        if not near:
            return [], positions
        wanted, lacking, found = as_array(positions), np.ones(len(positions), bool), Found()
        for kept in near:
            held = as_array(kept.positions)
            places = np.arange(*wanted.searchsorted([held[0], held[-1] + 1]))
            indices = held.searchsorted(wanted[places])
            hits = (held[indices] == wanted[places]) & lacking[places]
            if hits.any():
                lacking[places[hits]] = False
                found.append((places[hits], take(kept.items, compact(indices[hits]))))
        return found, compact(wanted[lacking])

    def digest_before(self, position: int) -> int | None:
        for kept in self._near(position - 1, position):
            if kept.digests is not None:
                return int(kept.digests[position - 1 - kept.first])
        return None


def filled(found: Found, computed: Items, count: int) -> tuple[Items, int]:
    """The first `count` elements, up to a gap that was not computed; and how many were found."""
    if not found:
        return computed, 0
    lacking = np.ones(count + 1, bool)
    for places, _ in found:
        lacking[places] = False
    gaps = np.flatnonzero(lacking)
    end = int(gaps[len(computed)])
    parts = [*found, (gaps[: len(computed)], computed)]
    order = np.concatenate([places for places, _ in parts]).argsort(kind="stable")[:end]
    joined = rows.joined([items for _, items in parts])
    in_order = bool((order[1:] > order[:-1]).all())
    return take(joined, compact(order) if in_order else order), end - len(computed)


class Cache:
    """The oldest chunk goes first, so a reader that is behind does not hold back the others."""

    def __init__(self, budget: int) -> None:
        self.nbytes = 0
        self._budget = budget
        self._chunks: deque[tuple[Window, _Kept, int]] = deque()

    def add(
        self, window: Window, positions: Positions, items: Items, digests: Hashes | None = None
    ) -> None:
        """With digests, the positions must be consecutive."""
        if not items:
            return
        kept = _Kept(int(positions[0]), positions, items, digests)
        window.widest = max(window.widest, end_of(positions) - kept.first)
        bisect.insort(window.chunks, kept, key=_first)
        nbytes = rows.nbytes(items) + _BYTES_PER_ELEMENT * len(items) + _BYTES_PER_CHUNK
        self._chunks.append((window, kept, nbytes))
        self.nbytes += nbytes
        while self.nbytes > self._budget and len(self._chunks) > _ALWAYS_KEPT:
            window, kept, nbytes = self._chunks.popleft()
            self.nbytes -= nbytes
            chunks = window.chunks
            del chunks[chunks.index(kept, bisect.bisect_left(chunks, kept.first, key=_first))]

    def discard(self, windows: set[Window]) -> None:
        self._chunks = deque(chunk for chunk in self._chunks.copy() if chunk[0] not in windows)
        self.nbytes = sum(chunk[2] for chunk in self._chunks)
