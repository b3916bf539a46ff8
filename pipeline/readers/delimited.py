"""CSV, whose records may span lines."""

import csv
import reprlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from feedline.pipeline.op import Json
from feedline.pipeline.readers import quotes
from feedline.pipeline.readers.dialect import Dialect
from feedline.pipeline.readers.format import Blocks, Check, Piece, even_cuts
from feedline.pipeline.readers.header import Header, header_of
from feedline.pipeline.readers.lines import Lines, Run, after, joined
from feedline.pipeline.readers.store import File
from feedline.pipeline.rows import Items, Rows

MAX_SCANNED_BYTES = 1 << 30
"""Local files are searched for safe cuts when the dataset is built, up to this much in all."""


class _Unsplit(Rows):
    """Lines with no quotes and the right number of fields. One string moves faster than many."""

    __slots__ = ("_delimiter",)

    def __init__(self, names: tuple[str, ...], columns: Sequence[Any], delimiter: str) -> None:
        super().__init__(names, columns)
        self._delimiter = delimiter

    def like(self, columns: Sequence[Any]) -> Rows:
        return _Unsplit(self.names, columns, self._delimiter)

    def form(self) -> Hashable:
        return self.names, self._delimiter

    def fields(self) -> Sequence[Any]:
        lines, width = self.columns[0], len(self.names)
        values = self._delimiter.join(lines).split(self._delimiter) if lines else []
        return [values[i::width] for i in range(width)]


@dataclass(frozen=True)
class Csv(Dialect):
    name = "from_csv"

    @property
    def _spans_lines(self) -> bool:
        return self.quoted_newlines and self.quotechar is not None

    def cuts(self, files: Sequence[File], step: int) -> list[list[int]]:
        if not self._spans_lines:
            return super().cuts(files, step)
        budget, cuts = MAX_SCANNED_BYTES, []
        for file in files:
            scanned = self.scannable(file) and file.size <= budget
            budget -= file.size * scanned
            cuts.append(self._scan(file, step) if scanned else [])
        return cuts

    def _scan(self, file: File, step: int) -> list[int]:
        header = header_of(self, file, lambda: None)
        if not isinstance(header, Header):
            return []
        opened = self.open(Piece(file), lambda: None)
        opened.seek(header.mark[0])
        wanted = even_cuts(file.size, step)
        starts = quotes.record_starts(opened, wanted, header.delimiter, self.quotechar or "")
        return [start for start in starts if start < file.size]

    def blocks(self, piece: Piece, mark: Json, check: Check) -> Blocks:
        header = header_of(self, piece.file, check)
        if not isinstance(header, Header):
            if header is not None and not piece.start:
                yield None, [header]
            return
        if mark is None and piece.start <= header.mark[0]:
            mark = header.mark
        lines = Lines(self, piece, mark, check)
        held: list[Run] = []
        size = tried = 0
        for run in chain(lines, [None]):
            if run is not None:
                held.append(run)
                size += len(run.data)
                if size < min(2 * tried, self.max_record_bytes):
                    continue  # Parsing a long record again after each run would take for ever.
            if held:
                start = lines.mark(held[0])
                records, used = self._records(lines, held, header, last=run is None)
                held = after(held, used)
                size = tried = sum(len(each.data) for each in held)
                yield start, records

    def _records(
        self, lines: Lines, runs: list[Run], header: Header, last: bool
    ) -> tuple[Items, int]:
        """The records that end within `runs`, and how many lines they take."""
        if not any(run.problems for run in runs):
            if rows := self._one_to_a_line(runs, header):
                return rows, len(rows)
        text, problems = joined(runs)
        names, number = header.names, runs[0].number
        records: list[Any] = []
        used = 0
        for start, used, row in self.rows(text, header.delimiter, last):
            span = range(number + start, number + used)
            if problems and (bad := [each for each in span if each in problems]):
                records.append(lines.failure(bad[0], problems[bad[0]]))
            elif isinstance(row, str):
                records.append(lines.failure(span[0], row))
            elif len(row) == len(names):
                records.append(dict(zip(names, row)))
            elif text[start].strip():
                problem = (
                    f"the record has {len(row)} field{'s' * (len(row) != 1)}, not the "
                    f"{len(names)} of "
                    f"{reprlib.repr(list(names))}. Quote any field that holds "
                    f"{header.delimiter!r}, or pass skip_lines if those are not the columns"
                )
                records.append(lines.failure(span[0], problem))
        return records, used

    def _one_to_a_line(self, runs: list[Run], header: Header) -> Rows | None:
        """The records if each line is a good one, which takes no loop in Python."""
        names, width, delimiter = tuple(header.names), len(header.names), header.delimiter
        lines = list(chain.from_iterable(run.lines for run in runs))
        quoted = self.quotechar and any(self.quotechar.encode() in run.data for run in runs)
        if width > 1 and not quoted:
            good = set(map(str.count, lines, repeat(delimiter))) == {width - 1}
            return _Unsplit(names, [lines], delimiter) if good else None
        try:
            rows = list(self.reader(lines, delimiter))
        except csv.Error:
            return None
        good = len(rows) == len(lines) and set(map(len, rows)) == {width}
        return Rows(names, list(map(list, zip(*rows)))) if good else None
