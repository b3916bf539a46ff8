"""`pack`."""

import reprlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Positions, as_array, failures_in
from feedline.pipeline.context import Context, Entry
from feedline.pipeline.errors import DivergenceError
from feedline.pipeline.gathering import Gathering, HandingOver
from feedline.pipeline.keys import Ints
from feedline.pipeline.op import Json, Node
from feedline.pipeline.rows import Rows
from feedline.pipeline.tape import chunk_of, entries_of, positions_of

_FIELDS = ("tokens", "segment_ids", "positions")
_NARROW = (np.uint16, np.uint32)


@dataclass(frozen=True, eq=False)
class Pack(HandingOver):
    name = "pack"
    settings = ("row_length",)

    row_length: int
    padding_value: int

    def open(self, context: Context) -> Node:
        return _Packing(self, context)


class _Packing(Gathering):
    def __init__(self, op: Pack, context: Context) -> None:
        super().__init__(op, context)
        self._op = op
        self._caller = Caller(op, context)
        self._row = Chunk.of([])  # The sequences of the row that is not full yet,
        self._row_at = as_array(range(0))  # their positions,
        self._used = 0  # and how many of the first one's tokens went into earlier rows.

    def add(self, positions: Positions, chunk: Chunk) -> Chunk:
        chunk = Chunk(self._caller.each(_as_tokens, chunk, positions), chunk.origins)
        parts, start = list[Chunk](), 0
        for stop in [*failures_in(chunk.items), len(chunk)]:
            self._row = Chunk.join([self._row, chunk[start:stop]])
            self._row_at = np.concatenate([self._row_at, as_array(positions[start:stop])])
            parts += self._full_rows(), chunk[stop : stop + 1]
            start = stop + 1
        return Chunk.join(parts)

    def flush(self) -> Chunk:
        if not self._row:
            return self._row
        tokens, ends = np.concatenate(self._row.elements), self._sizes().cumsum()
        row = _padded(tokens, ends, self._op.row_length, self._op.padding_value)
        return Chunk([row], self._row.origins[-1:])

    def _sizes(self) -> Ints:
        return np.fromiter(map(len, self._row.elements), np.int64, len(self._row))

    def _full_rows(self) -> Chunk:
        """Takes them out of what is held."""
        length, sizes = self._op.row_length, self._sizes()
        ends, filled = sizes.cumsum(), int(sizes.sum()) // length * length
        rows = Chunk.of([])
        if filled:
            tokens = np.concatenate(self._row.elements)[:filled]
            last = ends.searchsorted(np.arange(length, filled + 1, length))
            rows = Chunk(_Packed.of(tokens, ends, length), self._row.origins[last])
        kept = np.flatnonzero((ends > filled) & (sizes > 0))
        self._row, self._row_at = self._row.take(kept), self._row_at[kept]
        if not len(kept) or kept[0]:
            self._used = 0
        if len(kept):
            self._trim(filled - int((ends - sizes)[kept[0]]))
        return rows

    def _trim(self, count: int) -> None:
        if count:
            self._used += count
            self._row.elements[0] = self._row.elements[0][count:]

    def held(self) -> Iterable[Entry]:
        return entries_of(self._row_at, self._row)

    def detail(self) -> Json:
        return self._used

    def hold(self, entries: list[Entry], detail: Json) -> None:
        self._row, self._row_at = chunk_of(entries), as_array(positions_of(entries))
        self._row.items = self._caller.each(_as_tokens, self._row, self._row_at)
        if failures_in(self._row.items):
            raise DivergenceError
        self._used = 0
        self._trim(detail or 0)


class _Packed(Rows):
    """Held as narrow tokens and a mark where each segment starts: a fifth of the fields' size."""

    __slots__ = ()

    @staticmethod
    def of(tokens: Ints, ends: Ints, length: int) -> "_Packed":
        """`ends` says where the sequences end among the tokens, which fill whole rows."""
        marks = np.zeros(len(tokens), bool)
        marks[::length] = marks[ends[ends < len(tokens)]] = True
        bits = int(np.bitwise_or.reduce(tokens))
        narrow = next((kind for kind in _NARROW if 0 <= bits <= np.iinfo(kind).max), np.int64)
        columns = tokens.astype(narrow), marks
        return _Packed(_FIELDS, [column.reshape(-1, length) for column in columns])

    def form(self) -> Hashable:
        """Tokens of different widths can be joined."""
        return _Packed, self.columns[0].shape[1:]

    def fields(self) -> Sequence[Any]:
        tokens, marks = self.columns
        length, starts = marks.shape[-1], np.flatnonzero(marks)
        sizes, offsets = np.append(starts[1:], marks.size) - starts, starts % length
        numbers = np.arange(1, len(starts) + 1) - starts.searchsorted(starts - offsets)
        segment_ids, positions = (
            each.astype(np.int32).repeat(sizes).reshape(marks.shape) for each in (numbers, offsets)
        )
        np.subtract(np.arange(length, dtype=np.int32), positions, out=positions)
        return tokens.astype(np.int64), segment_ids, positions


def _padded(tokens: Ints, ends: Ints, length: int, value: int) -> dict[str, Any]:
    (row,) = _Packed.of(tokens, ends, len(tokens)).tolist()
    return {
        name: np.pad(row[name], (0, length - len(tokens)), constant_values=filler)
        for name, filler in zip(_FIELDS, (value, 0, 0))
    }


def _as_tokens(sequence: Any) -> Ints:
    tokens = np.asarray(sequence)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(f"pack needs flat sequences of integers, not {reprlib.repr(sequence)}.")
    return tokens.astype(np.int64, copy=False)
