"""`pack`."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Positions, failures_in
from feedline.pipeline.context import Context, Entry
from feedline.pipeline.errors import DivergenceError
from feedline.pipeline.gathering import Gathering, HandingOver
from feedline.pipeline.keys import Ints
from feedline.pipeline.op import Json, Node
from feedline.pipeline.tape import chunk_of, entries_of, positions_of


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
        self._row: list[Entry] = []  # The sequences of the row that is not full yet,
        self._count = 0  # their tokens,
        self._used = 0  # and how many of the first sequence's went into earlier rows.

    def add(self, positions: Positions, chunk: Chunk) -> Chunk:
        sequences = self._caller.each(_as_tokens, chunk, positions)
        entries = entries_of(positions, Chunk(sequences, chunk.origins))
        parts, start = [], 0
        for stop in [*failures_in(sequences), len(sequences)]:
            for entry in entries[start:stop]:
                if len(entry[1]):
                    self._row.append(entry)
                    self._count += len(entry[1])
            if self._count >= self._op.row_length:
                parts.append(self._rows(self._count // self._op.row_length))
            if stop < len(sequences):
                parts.append(Chunk.of([sequences[stop]], [entries[stop][2]]))
            start = stop + 1
        return Chunk.join(parts)

    def _rows(self, count: int) -> Chunk:
        length, held = self._op.row_length, self._row
        total = count * length
        filled = min(total, self._count)
        ends = np.cumsum([len(entry[1]) for entry in held])
        tokens = np.concatenate([entry[1] for entry in held])[:filled]
        row_starts = np.arange(0, total, length)
        # A segment starts with each sequence and with each row.
        starts = np.union1d(row_starts, ends[ends < filled])
        sizes = np.diff(starts, append=filled)
        numbers = (
            np.arange(1, len(starts) + 1) - np.searchsorted(starts, row_starts)[starts // length]
        )
        columns = [
            tokens,
            numbers.astype(np.int32).repeat(sizes),
            np.arange(filled, dtype=np.int32) - starts.astype(np.int32).repeat(sizes),
        ]
        if filled < total:
            pads = (self._op.padding_value, 0, 0)
            columns = [
                np.pad(c, (0, total - filled), constant_values=p) for c, p in zip(columns, pads)
            ]
        rows = [
            {"tokens": row[0], "segment_ids": row[1], "positions": row[2]}
            for row in zip(*(column.reshape(count, length) for column in columns))
        ]
        last = np.searchsorted(ends, np.minimum(row_starts + length, filled))
        self._keep_after(filled, ends)
        return Chunk.of(rows, [held[i][2] for i in last.tolist()])

    def _keep_after(self, filled: int, ends: Ints) -> None:
        first = int(np.searchsorted(ends, filled, side="right"))
        self._row, self._count = self._row[first:], self._count - filled
        used = self._used if first == 0 else 0
        self._trim(used, filled - (int(ends[first - 1]) if first else 0))

    def _trim(self, used: int, more: int) -> None:
        self._used = used + more
        if self._row:
            position, tokens, origin = self._row[0]
            self._row[0] = (position, tokens[more:], origin)

    def flush(self) -> Chunk:
        return self._rows(1) if self._row else Chunk.of([])

    def held(self) -> Iterable[Entry]:
        return self._row

    def detail(self) -> Json:
        return self._used

    def hold(self, entries: list[Entry], detail: Json) -> None:
        sequences = self._caller.each(_as_tokens, chunk_of(entries), positions_of(entries))
        if failures_in(sequences):
            raise DivergenceError
        self._row = [(entry[0], tokens, entry[2]) for entry, tokens in zip(entries, sequences)]
        self._trim(0, detail or 0)
        self._count = sum(len(entry[1]) for entry in self._row)


def _as_tokens(sequence: Any) -> Ints:
    tokens = np.asarray(sequence)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(f"pack needs flat sequences of integers, not {reprlib.repr(sequence)}.")
    return tokens.astype(np.int64, copy=False)
