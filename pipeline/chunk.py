"""What moves between nodes: positions go up, and chunks of elements come down."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np

from feedline.pipeline import keys
from feedline.pipeline.keys import Hashes, Ints
from feedline.pipeline.rows import Items, Rows, as_list, joined

Positions: TypeAlias = range | Ints
"""Strictly ascending."""

SOURCE_BITS = 20
"""The low bits of an origin's first column number the source. The rest only feed digests."""

_COLUMN_WEIGHTS = np.array([0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F])


_failures: WeakSet["Failure"] = WeakSet()
"""Those of the whole process. It usually has none, and then no chunk has to be searched."""


@dataclass(frozen=True, eq=False)
class Failure:
    """Stands in a failed element's position. `ignore_errors` never drops a fatal one."""

    error: BaseException
    fatal: bool = False

    def __post_init__(self) -> None:
        _failures.add(self)

    def __reduce__(self) -> Any:
        return Failure, (self.error, self.fatal)  # A copy must be counted too.


class _HoleError(RuntimeError):
    pass


def hole() -> Failure:
    """Fills a block that a window left short. Ops pass it on as they do any failure."""
    return Failure(_HoleError("A hole reached the consumer."), fatal=True)


def is_hole(element: Any) -> bool:
    return type(element) is Failure and type(element.error) is _HoleError


@dataclass(slots=True)
class Chunk:
    """Elements, and for each the origin (source, index, item) of the last record in it.

    The item counts from 1 within what `flat_map` made of a record, and is otherwise 0. An op that
    only moves elements uses `items`, and leaves a table's rows as columns.
    """

    items: Items
    origins: Ints

    @property
    def elements(self) -> list[Any]:
        self.items = as_list(self.items)
        return self.items

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, part: slice) -> "Chunk":
        return Chunk(self.items[part], self.origins[part])

    def take(self, indices: Positions) -> "Chunk":
        if isinstance(indices, range):
            return self[indices.start : indices.stop : indices.step]
        return Chunk(take(self.items, indices), self.origins.take(indices, axis=0))

    @staticmethod
    def of(elements: Items, origins: Sequence[Sequence[int]] | None = None) -> "Chunk":
        if origins is None:
            return Chunk(elements, np.zeros((len(elements), 3), np.int64))
        flat = np.fromiter(chain.from_iterable(origins), np.int64, 3 * len(elements))
        return Chunk(elements, flat.reshape(-1, 3))

    @staticmethod
    def from_source(source: int, indices: Positions, elements: Items) -> "Chunk":
        chunk = Chunk.of(elements)
        if source:
            chunk.origins[:, 0] = source
        chunk.origins[:, 1] = as_array(indices)
        return chunk

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) < 2:
            return chunks[0] if chunks else Chunk.of([])
        items = joined([chunk.items for chunk in chunks])
        return Chunk(items, np.concatenate([chunk.origins for chunk in chunks]))

    def fold_origins(self) -> Ints:
        """One number for each origin."""
        folded: Ints = self.origins @ _COLUMN_WEIGHTS
        return folded

    def digests(self, start: int, before: int) -> Hashes:
        """The running digest after each element, for a chunk that begins at position `start`."""
        placed = self.fold_origins() + np.arange(start, start + len(self))
        running: Hashes = keys.hashes(1, placed).cumsum()
        return running + np.uint64(before)


def pick(values: Sequence[Any], indices: Positions) -> list[Any]:
    if isinstance(indices, range):
        part = values[indices.start : indices.stop : indices.step]
        return part if isinstance(part, list) else list(part)
    return [values[i] for i in indices.tolist()]


def take(items: Items, indices: Positions) -> Items:
    if isinstance(indices, range):
        return items[indices.start : indices.stop : indices.step]
    return items.take(indices) if isinstance(items, Rows) else pick(items, indices)


def failures_in(elements: Items) -> list[int]:
    """The indices of the failed elements."""
    if not _failures or isinstance(elements, Rows) or Failure not in map(type, elements):
        return []
    return [i for i, element in enumerate(elements) if type(element) is Failure]


def as_array(positions: Positions) -> Ints:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step)
    return positions


def compact(positions: Ints) -> Positions:
    """The same positions, as a range if they are evenly spaced."""
    if not len(positions):
        return range(0)
    first, last = int(positions[0]), int(positions[-1])
    if last - first == len(positions) - 1:
        return range(first, last + 1)
    step = int(positions[1]) - first
    even = last - first == step * (len(positions) - 1)
    if even and (positions[1:] - positions[:-1] == step).all():
        return range(first, last + 1, step)
    return positions


def end_of(positions: Positions) -> int:
    return int(positions[-1]) + 1 if len(positions) else 0


def split_at(positions: Positions, limit: int) -> tuple[Positions, Positions]:
    """The positions below `limit`, and the rest."""
    count = len(positions) if end_of(positions) <= limit else bisect.bisect_left(positions, limit)
    return positions[:count], positions[count:]


def scale(positions: Positions, step: int, offset: int) -> Positions:
    """`offset + step * position` for each position."""
    if isinstance(positions, range):
        start, stride = offset + step * positions.start, step * positions.step
        return range(start, start + stride * len(positions), stride)
    return positions * step + offset
