"""CSV, whose records may span lines."""

import csv
import reprlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from feedline.pipeline import checks
from feedline.pipeline.chunk import Failure
from feedline.pipeline.op import Json
from feedline.pipeline.readers import quotes
from feedline.pipeline.readers.format import Blocks, Check, Piece, even_cuts
from feedline.pipeline.readers.lines import Lines, Run, Textual
from feedline.pipeline.readers.store import File
from feedline.pipeline.rows import Items, Rows

MAX_SCANNED_BYTES = 1 << 30
"""Local files are searched for safe cuts when the dataset is built, up to this much in all."""

_DELIMITERS = ",;\t|"
_SAMPLED_LINES = 64


class _Header(NamedTuple):
    names: Sequence[str]
    delimiter: str
    mark: Json
    """Of the line after it."""
    plain: bool = False
    """Whether it is one line that leaves no doubt of the delimiter."""


class _HeaderError(Exception):
    pass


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
class Csv(Textual):
    name = "from_csv"

    delimiter: str | None
    quotechar: str | None
    column_names: tuple[str, ...] | None
    skip_lines: int
    quoted_newlines: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "skip_lines", checks.integer("skip_lines", self.skip_lines))
        for name, value in ("delimiter", self.delimiter), ("quotechar", self.quotechar):
            single = isinstance(value, str) and len(value) == 1 and value.isascii()
            if value is not None and (not single or value in "\r\n"):
                raise ValueError(f"{name} must be one ASCII character or None, not {value!r}.")
        if self.quotechar and self.quotechar in (self.delimiter or _DELIMITERS):
            raise ValueError(f"quotechar must not be a delimiter, as {self.quotechar!r} is.")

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
        header = self._header(file, lambda: None)
        if not isinstance(header, _Header):
            return []
        opened = self.open(Piece(file), lambda: None)
        opened.seek(header.mark[0])
        wanted = even_cuts(file.size, step)
        starts = quotes.record_starts(opened, wanted, header.delimiter, self.quotechar or "")
        return [start for start in starts if start < file.size]

    def blocks(self, piece: Piece, mark: Json, check: Check) -> Blocks:
        header = self._header(piece.file, check)
        if not isinstance(header, _Header):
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
                held = _after(held, used)
                size = tried = sum(len(each.data) for each in held)
                yield start, records

    def _reader(self, lines: Sequence[str], delimiter: str) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quotechar else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=delimiter, quotechar=self.quotechar, quoting=quoting, strict=True
        )

    def _records(
        self, lines: Lines, runs: list[Run], header: _Header, last: bool
    ) -> tuple[Items, int]:
        """The records that end within `runs`, and how many lines they take."""
        if not any(run.problems for run in runs):
            if rows := self._one_to_a_line(runs, header):
                return rows, len(rows)
        text, problems = _joined(runs)
        names, number = header.names, runs[0].number
        records: list[Any] = []
        used = 0
        for start, used, row in self._rows(text, header.delimiter, last):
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

    def _one_to_a_line(self, runs: list[Run], header: _Header) -> Rows | None:
        """The records if each line is a good one, which takes no loop in Python."""
        names, width, delimiter = tuple(header.names), len(header.names), header.delimiter
        lines = list(chain.from_iterable(run.lines for run in runs))
        quoted = self.quotechar and any(self.quotechar.encode() in run.data for run in runs)
        if width > 1 and not quoted:
            good = set(map(str.count, lines, repeat(delimiter))) == {width - 1}
            return _Unsplit(names, [lines], delimiter) if good else None
        try:
            rows = list(self._reader(lines, delimiter))
        except csv.Error:
            return None
        good = len(rows) == len(lines) and set(map(len, rows)) == {width}
        return Rows(names, list(map(list, zip(*rows)))) if good else None

    def _rows(
        self, text: list[str], delimiter: str, last: bool
    ) -> Iterator[tuple[int, int, list[str] | str]]:
        """Ranges of lines, each with its fields or its problem. Unless `last`, more may follow.

        Where the quotes make no sense only the first line is given up, so an unclosed quote does
        not take the following records with it.
        """
        # The module's limit is global. It is only ever raised, and only for files that need it.
        if (size := sum(map(len, text))) > csv.field_size_limit():
            csv.field_size_limit(min(size, 2**31 - 1))
        start = 0
        while start < len(text):
            base, reader = start, self._reader(text[start:], delimiter)
            problem = ""
            try:
                for row in reader:
                    end = base + reader.line_num
                    if end > start + 1 and (problem := self._span_problem(text[start:end])):
                        break
                    yield start, end, row
                    start = end
            except csv.Error as error:
                taken = text[start : base + reader.line_num]
                unclosed = "end of data" in str(error)
                problem = self._span_problem(taken) if unclosed or len(taken) > 1 else ""
                if unclosed and not problem and not last:
                    return
                problem = problem or (
                    "a quoted field is not closed, or goes on after its closing quote. Double the "
                    "quotes within a field, or pass quotechar=None if quotes mean nothing here"
                )
            if problem:
                yield start, start + 1, problem
                start += 1

    def _span_problem(self, text: list[str]) -> str:
        if not self.quoted_newlines:
            return (
                "a quoted field does not end on its line, though quoted_newlines=False says all do"
            )
        return self.too_long if sum(map(len, text)) > self.max_record_bytes else ""

    def _header(self, file: File, check: Check) -> _Header | Failure | None:
        """None if the file has no lines to read. Every piece asks, and lines may be long."""
        header = self._judged_header(file, check, 0)
        plain = isinstance(header, _Header) and header.plain
        return header if plain else self._judged_header(file, check, _SAMPLED_LINES)

    def _judged_header(self, file: File, check: Check, sample: int) -> _Header | Failure | None:
        lines = Lines(self, Piece(file), None, check, glancing=True)
        runs = self._first_runs(lines, sample)
        if not runs:
            return None
        (text, problems), number = _joined(runs), runs[0].number
        try:
            if number in problems and self.column_names is None:
                raise _HeaderError(problems[number])
            delimiter = self.delimiter or self._delimiter(text[:_SAMPLED_LINES])
            _, used, names = next(self._rows(text[:_SAMPLED_LINES], delimiter, last=True))
            alone = [each for each in _DELIMITERS if each in text[0]] == [delimiter]
            divided = used == 1 and isinstance(names, list) and len(names) > 1 and all(names)
            plain = divided and (alone or self.delimiter is not None)
            if self.column_names is not None:
                return _Header(self.column_names, delimiter, lines.mark(runs[0]), plain)
            if isinstance(names, str):
                raise _HeaderError(names)
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise _HeaderError(
                    f"the header names {twice[0]!r} more than once. Pass skip_lines if this is not "
                    "the header, and column_names to give other names"
                )
            # A spreadsheet pads a title to the table's width. Wider ones name '' twice.
            if names[1:] == [""]:
                below = next((line for line in text[used:] if line.strip(f"{delimiter} \r\n")), "")
                if below and not below.rstrip("\r\n").endswith(delimiter):
                    raise _HeaderError(
                        "the second column has values but no name. Pass skip_lines if this line "
                        "is a title, and column_names to give other names"
                    )
        except _HeaderError as error:
            return lines.failure(number, str(error))
        rest = _after(runs, used) or [runs[-1].after(len(runs[-1].lines))]
        return _Header(names, delimiter, lines.mark(rest[0]), plain)

    def _first_runs(self, lines: Lines, sample: int) -> list[Run]:
        """Enough lines to judge by, from the first that is neither skipped nor blank."""
        runs: list[Run] = []
        for run in lines:
            if not runs:
                skipped = max(0, self.skip_lines - run.number)
                rest = islice(enumerate(run.lines), skipped, None)
                first = next((i for i, line in rest if line.strip() or self._is_data(line)), None)
                if first is None and not run.data:  # What could not be read must not go unsaid.
                    return [run]
                runs += [] if first is None else [run.after(first)]
            else:
                runs.append(run)
            count, size = sum(len(r.lines) for r in runs), sum(len(r.data) for r in runs)
            if count > sample or (count > 1 and size > self.max_record_bytes):
                break
        return runs

    def _is_data(self, blank: str) -> bool:
        """Whether a blank line is a record of empty fields."""
        return self.column_names is not None and (self.delimiter or "\t") in blank

    def _delimiter(self, text: list[str]) -> str:
        """The one that divides the first line, with the next lines to settle a doubt."""
        dividing = [each for each in _DELIMITERS if next(self._widths(text, each), 0) > 1]
        if len(dividing) > 1:
            steady = [each for each in dividing if len(set(self._widths(text, each))) == 1]
            if len(steady) != 1:
                options = " or ".join(map(repr, steady or dividing))
                raise _HeaderError(f"the delimiter could be {options}. Pass delimiter")
            return steady[0]
        for each in () if dividing else _DELIMITERS:
            below = list(self._widths(text, each))[1:]
            if (
                2 * sum(width > 1 for width in below) > len(below) > 1
                and below[-1] == below[-2] > 1
            ):
                raise _HeaderError(
                    f"this line has one field, but {each!r} divides the next ones. Pass skip_lines "
                    "if it is a title, or else delimiter"
                )
        return dividing[0] if dividing else ","

    def _widths(self, text: list[str], delimiter: str) -> Iterator[int]:
        """The number of fields in each record, up to the first that makes no sense."""
        for start, _, row in self._rows(text, delimiter, last=True):
            if isinstance(row, str):
                break
            if len(row) > 1 or text[start].strip():
                yield len(row)


def _joined(runs: list[Run]) -> tuple[list[str], dict[int, str]]:
    problems = {number: problem for run in runs for number, problem in run.problems.items()}
    return list(chain.from_iterable(map(Run.with_breaks, runs))), problems


def _after(runs: list[Run], count: int) -> list[Run]:
    """The runs without their first `count` lines."""
    for index, run in enumerate(runs):
        if count < len(run.lines):
            return [run.after(count), *runs[index + 1 :]]
        count -= len(run.lines)
    return []
