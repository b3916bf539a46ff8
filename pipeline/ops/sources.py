"""The indexed sources."""

import os
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import xxhash

from feedline.pipeline import trees
from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Positions, as_array, pick, split_at
from feedline.pipeline.collate import Table
from feedline.pipeline.context import Context
from feedline.pipeline.op import Node, Op


class Source(Op):
    """Data that is at hand: any indices can be looked up, with repeats, and no user code runs."""

    settings: ClassVar[tuple[str, ...]] = ("length",)

    @abstractmethod
    def lookup(self, indices: Positions) -> list[Any]: ...

    def open(self, context: Context) -> Node:
        return _Lookup(self, context)


class _Lookup(Node):
    def __init__(self, op: Source, context: Context) -> None:
        self._op = op
        self._number = context.source_number(op)
        self._length = op.length or 0

    def get(self, positions: Positions) -> Chunk:
        """Positions that all exist may come in any order."""
        indices = split_at(positions, self._length)[0]
        return Chunk.from_source(self._number, indices, self._op.lookup(indices))

    def size(self, cap: int) -> int:
        return min(self._length, cap)


@dataclass(frozen=True, eq=False)
class Range(Source):
    name = "range"
    settings = ("values",)

    values: range

    @cached_property
    def length(self) -> int:
        return len(self.values)

    def lookup(self, indices: Positions) -> list[Any]:
        values = self.values
        if isinstance(indices, np.ndarray) and max(abs(values.start), abs(values.stop)) < 2**62:
            return (indices * values.step + values.start).tolist()  # type: ignore[no-any-return]
        return pick(values, indices)


@dataclass(frozen=True, eq=False)
class Slices(Source):
    name = "from_tensor_slices"

    table: Table

    @cached_property
    def length(self) -> int:
        return self.table.length

    def lookup(self, indices: Positions) -> list[Any]:
        return self.table.rows(indices)


@dataclass(frozen=True, eq=False)
class Items(Source):
    """A list. Its items are copied, or a function that changes one would change later epochs."""

    name = "from_sequence"

    items: list[Any] | tuple[Any, ...]
    copied: bool = True

    @cached_property
    def length(self) -> int:
        return len(self.items)

    def lookup(self, indices: Positions) -> list[Any]:
        items = pick(self.items, indices)
        return trees.copies(items) if self.copied else items


@dataclass(frozen=True, eq=False)
class Files(Source):
    name = "list_files"
    settings = ("length", "files")

    paths: tuple[str, ...]

    @cached_property
    def length(self) -> int:
        return len(self.paths)

    @cached_property
    def files(self) -> str:
        return xxhash.xxh3_64_hexdigest(os.fsencode("\0".join(self.paths)))

    def lookup(self, indices: Positions) -> list[Any]:
        return pick(self.paths, indices)

    def record(self, index: int) -> str:
        return f"file {self.paths[index]}"


@dataclass(frozen=True, eq=False)
class Indexable(Op):
    """Any other object with `__len__` and `__getitem__`, which is user code."""

    name = "from_sequence"
    settings = ("length",)

    sequence: Any
    count: int

    @cached_property
    def length(self) -> int:
        return self.count

    @property
    def function(self) -> Any:
        return self.sequence

    def open(self, context: Context) -> Node:
        return _Indexing(self, context)


class _Indexing(Node):
    def __init__(self, op: Indexable, context: Context) -> None:
        self._op = op
        self._number = context.source_number(op)
        self._caller = Caller(op, context)

    def get(self, positions: Positions) -> Chunk:
        indices = split_at(positions, self._op.count)[0]
        chunk = Chunk.from_source(self._number, indices, as_array(indices).tolist())
        chunk.items = self._caller.each(self._op.sequence.__getitem__, chunk, indices)
        return chunk

    def size(self, cap: int) -> int:
        return min(self._op.count, cap)
