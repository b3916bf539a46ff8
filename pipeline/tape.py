"""Reading an input for an op that holds elements, and saving those as positions."""

import bisect
from collections.abc import Callable, Iterable

import numpy as np

from feedline.pipeline.chunk import Chunk, Positions, as_array, compact
from feedline.pipeline.context import Entry
from feedline.pipeline.errors import DivergenceError
from feedline.pipeline.op import Json, Node
from feedline.pipeline.pacing import MarkTimer

NEAR_MARKS = 25
"""Across this few marks, reading on is quicker than loading the later one."""

_SPARE_MARKS = 256


def chunk_of(entries: list[Entry]) -> Chunk:
    return Chunk.of([entry[1] for entry in entries], [entry[2] for entry in entries])


def positions_of(entries: list[Entry]) -> Positions:
    return np.array([entry[0] for entry in entries], np.int64)


def entries_of(positions: Positions, chunk: Chunk) -> list[Entry]:
    return list(zip(as_array(positions).tolist(), chunk.elements, chunk.origins.tolist()))


class Tape:
    """Keeps a mark before each held element, from which a restore can fetch it again."""

    def __init__(self, source: Node, held: Callable[[], Iterable[Entry]]) -> None:
        self._source = source
        self._held = held
        self._start_over()

    def _start_over(self) -> None:
        self.position = 0
        self._starts: list[int] = []
        self._marks: list[tuple[int, Json]] = []  # With a serial number, to tell how far apart.
        self._last: list[Entry] = []
        self._timer = MarkTimer()
        self._prune_at = _SPARE_MARKS

    def read(self, count: int) -> list[Entry]:
        start, chunk = self.position, self.read_chunk(count)
        return entries_of(range(start, self.position), chunk)

    def read_chunk(self, count: int) -> Chunk:
        if self._timer.due():
            self._mark(self.position, self._timer.run(self._source.save))
        chunk = self._source.get(range(self.position, self.position + count))
        if len(chunk):
            self.position += len(chunk)
            self._last = [(self.position - 1, None, chunk.origins[-1].tolist())]
        return chunk

    def _mark(self, position: int, state: Json, gap: int = 1) -> None:
        if len(self._marks) >= self._prune_at:
            kept = sorted({self._mark_before(entry[0]) for entry in self._needed()})
            self._starts = [self._starts[i] for i in kept]
            self._marks = [self._marks[i] for i in kept]
            self._prune_at = 2 * len(kept) + _SPARE_MARKS
        self._starts.append(position)
        self._marks.append(((self._marks[-1][0] if self._marks else 0) + gap, state))

    def _mark_before(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position) - 1

    def _needed(self) -> list[Entry]:
        """What is held, and the last element read, which shows that the replay is in step."""
        needed = {entry[0]: entry for entry in (*self._last, *self._held())}
        return [needed[position] for position in sorted(needed)]

    def save(self) -> Json:
        needed = self._needed()
        if not needed:
            return [[[0, self._source.save(), []]], False, 0]
        groups: list[Json] = []
        serial_before = previous = 0
        for position, _, _ in needed:
            index = self._mark_before(position)
            serial, state = self._marks[index]
            if not groups or serial > serial_before + NEAR_MARKS:
                previous = self._starts[index]
                groups.append([previous, state, []])
            groups[-1][2].append(position - previous)
            serial_before, previous = serial, position
        holds_last = needed[-1] is not self._last[0]
        return [groups, holds_last, _digest(needed)]

    def load(self, state: Json) -> list[Entry]:
        """Fetches what was held."""
        groups, holds_last, digest = state
        self._start_over()
        self._prune_at += len(groups)
        entries: list[Entry] = []
        for start, mark, gaps in groups:
            self._mark(start, mark, gap=NEAR_MARKS + 1)
            self._source.load(mark)
            positions = start + np.cumsum(gaps, dtype=np.int64)
            chunk = self._source.get(compact(positions))
            entries += entries_of(positions, chunk)
        if _digest(entries) != digest:
            raise DivergenceError
        if entries:
            self.position = entries[-1][0] + 1
            self._last = [(entries[-1][0], None, entries[-1][2])]
        return entries if holds_last else entries[:-1]


def _digest(entries: list[Entry]) -> int:
    return int(chunk_of(entries).digests(0, 0)[-1]) if entries else 0
