"""The planner's op that makes a lane emit whole blocks only."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from feedline.pipeline.chunk import Chunk, Failure, Positions, as_array, is_hole
from feedline.pipeline.context import Context, Entry
from feedline.pipeline.gathering import Gathering, HandingOver
from feedline.pipeline.op import Json, Node
from feedline.pipeline.tape import chunk_of, entries_of, positions_of


@dataclass(frozen=True, eq=False)
class Blocks(HandingOver):
    """Passes on blocks of `size` elements.

    In a coordinated job each block is a step. The elements of blocks with holes wait until
    they make a block together, so they do not shift the others. A failure cannot wait: it fills
    its block, and every rank raises it in the same step.
    """

    name = "blocks"
    timed = False

    size: int
    holes: bool = False

    def open(self, context: Context) -> Node:
        return _Blocking(self, context)


class _Blocking(Gathering):
    def __init__(self, op: Blocks, context: Context) -> None:
        super().__init__(op, context)
        self._op = op
        self._partial = Chunk.of([])
        self._partial_at = as_array(range(0))
        self._spare: list[Entry] = []

    def add(self, positions: Positions, chunk: Chunk) -> Chunk:
        size = self._op.size
        chunk = Chunk.join([self._partial, chunk])
        positions = np.concatenate([self._partial_at, as_array(positions)])
        whole = len(chunk) // size * size
        self._partial, self._partial_at = chunk[whole:], positions[whole:]
        if not self._op.holes:
            return chunk[:whole]
        entries = entries_of(positions[:whole], chunk[:whole])
        blocks = [entries[start : start + size] for start in range(0, whole, size)]
        return chunk_of([entry for block in blocks for entry in self._mend(block)])

    def _mend(self, block: list[Entry]) -> list[Entry]:
        size = self._op.size
        real = [entry for entry in block if not is_hole(entry[1])]
        if len(real) == size or all(type(entry[1]) is Failure for entry in real):
            return (real * size)[:size]
        self._spare += real
        if len(self._spare) < size:
            return []
        block, self._spare = self._spare[:size], self._spare[size:]
        return block

    def flush(self) -> Chunk:
        return chunk_of(self.leftovers())

    def held(self) -> Iterable[Entry]:
        return self._spare + entries_of(self._partial_at, self._partial[:])

    def leftovers(self) -> list[Entry]:
        return [entry for entry in self.held() if not is_hole(entry[1])]

    def detail(self) -> Json:
        return len(self._spare)

    def hold(self, entries: list[Entry], detail: Json) -> None:
        self._spare, partial = entries[: detail or 0], entries[detail or 0 :]
        self._partial, self._partial_at = chunk_of(partial), as_array(positions_of(partial))
