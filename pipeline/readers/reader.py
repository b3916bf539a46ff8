"""A reader is a `flat_map` over an indexed list of pieces, which gives it lanes and replays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import xxhash

from feedline.pipeline import rows
from feedline.pipeline.chunk import Chunk, Positions, as_array
from feedline.pipeline.context import Context
from feedline.pipeline.op import Described, Json, Node, Op
from feedline.pipeline.ops.interleave import Interleave
from feedline.pipeline.ops.shuffle import Shuffle
from feedline.pipeline.ops.sources import Source
from feedline.pipeline.readers.format import Blocks, Format, Piece
from feedline.pipeline.readers.store import File
from feedline.pipeline.rows import Items
from feedline.pipeline.stream import Stream

MIN_PIECE_BYTES = 32 << 10
_CHEAP_PIECE_BYTES = 1 << 20
"""From this size, opening a piece costs next to nothing beside reading it."""

_FEW_PIECES, _MANY_PIECES = 64, 256
"""One for each lane, or where they are cheap several, so that the lanes end together."""


def reader(files: Sequence[File], form: Format, shuffle: bool) -> Op:
    form.require_packages(files)
    total = sum(file.size for file in files)
    step = max(
        MIN_PIECE_BYTES, min(total // _FEW_PIECES, _CHEAP_PIECE_BYTES), total // _MANY_PIECES
    )
    large = [file for file in files if file.size >= 2 * step]
    cuts = dict(zip(large, form.cuts(large, step)))
    pieces = tuple(
        Piece(file, start or 0, end)
        for file in files
        if file.size
        for start, end in pairwise([None, *cuts.get(file, ()), None])
    )
    source = Pieces(pieces, form)
    order = Shuffle(source, None, None) if shuffle else source
    records = max(len(pieces), total // form.typical_bytes)
    return Reader(order, partial(_Opened, form), form.name, records=records)


@dataclass(frozen=True, eq=False)
class Pieces(Source):
    name = "pieces"
    settings = ("length", "size", "files", "format")

    pieces: tuple[Piece, ...]
    format: Format

    @cached_property
    def length(self) -> int:
        return len(self.pieces)

    @cached_property
    def size(self) -> int:
        return sum(piece.file.size for piece in self.pieces if not piece.start)

    @cached_property
    def files(self) -> str:
        lines = (f"{file.name}\0{file.size}\0{start}" for file, start, _ in self.pieces)
        return xxhash.xxh3_64_hexdigest(os.fsencode("\0".join(lines)))

    @property
    def label(self) -> str:
        files = sum(not piece.start for piece in self.pieces)
        return f"pieces({self.length} of {files} file{'s' * (files != 1)}, {self.size:,} bytes)"

    def lookup(self, indices: Positions) -> list[Any]:
        return [self.pieces[index] for index in as_array(indices).tolist()]

    def record(self, index: int) -> str:
        file, start, _ = self.pieces[index]
        return f"file {file.name}" + f", counting from {self.format.unit} {start}" * bool(start)


@dataclass(frozen=True, eq=False)
class Reader(Interleave):
    settings = ()  # type: ignore[assignment]

    records: int = 0
    """A guess."""

    @property
    def label(self) -> str:
        return self.signature


class _Opened(Described):
    def __init__(self, form: Format, piece: Piece) -> None:
        self._op = _Records(form, piece)


@dataclass(frozen=True, eq=False)
class _Records(Op):
    name = "records"
    positional = False

    format: Format
    piece: Piece

    def open(self, context: Context) -> Node:
        return _Reading(self, context)


class _Reading(Stream):
    """Its state is the mark of the block in hand, and the numbers of its first and next records."""

    def __init__(self, op: _Records, context: Context) -> None:
        super().__init__(context)
        self._op = op
        self._from: Json = None
        self._first = self._next = 0
        self._block: Items = []
        self._blocks: Blocks | None = None

    def read(self, count: int) -> Chunk | None:
        if self._blocks is None:
            # Through the runtime, whose check changes from one request to the next.
            runtime = self._runtime
            self._blocks = self._op.format.blocks(
                self._op.piece, self._from, lambda: runtime.check()
            )
        start, parts = self._next, list[Items]()
        while self._next - start < count:
            if self._next < self._first + len(self._block):
                parts.append(self._block[self._next - self._first :])  # The work is done for all.
                self._next += len(parts[-1])
            elif block := next(self._blocks, None):
                self._first += len(self._block)
                self._from, self._block = block
            else:
                break
        return Chunk.from_source(0, range(start, self._next), rows.joined(parts)) if parts else None

    def snapshot(self) -> Json:
        return [self._from, self._first, self._next]

    def restore(self, snapshot: Json) -> None:
        self._from, self._first, self._next = snapshot
        self._block, self._blocks = [], None
