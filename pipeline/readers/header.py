"""Finding a CSV file's header and delimiter, and asking where they are in doubt."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from feedline.pipeline.chunk import Failure
from feedline.pipeline.op import Json
from feedline.pipeline.readers.dialect import DELIMITERS, Dialect
from feedline.pipeline.readers.format import Check, Piece
from feedline.pipeline.readers.lines import Lines, Run, after, joined
from feedline.pipeline.readers.store import File

_SAMPLED_LINES = 64


class Header(NamedTuple):
    names: Sequence[str]
    delimiter: str
    mark: Json
    """Of the line after it."""
    plain: bool = False
    """Whether it is one line that leaves no doubt of the delimiter."""


class _HeaderError(Exception):
    pass


def header_of(form: Dialect, file: File, check: Check) -> Header | Failure | None:
    """None if the file has no lines to read. Every piece asks, and lines may be long."""
    header = _judged_header(form, file, check, 0)
    plain = isinstance(header, Header) and header.plain
    return header if plain else _judged_header(form, file, check, _SAMPLED_LINES)


def _judged_header(form: Dialect, file: File, check: Check, sample: int) -> Header | Failure | None:
    lines = Lines(form, Piece(file), None, check, glancing=True)
    runs = _first_runs(form, lines, sample)
    if not runs:
        return None
    (text, problems), number = joined(runs), runs[0].number
    try:
        if number in problems and form.column_names is None:
            raise _HeaderError(problems[number])
        delimiter = form.delimiter or _delimiter(form, text[:_SAMPLED_LINES])
        _, used, names = next(form.rows(text[:_SAMPLED_LINES], delimiter, last=True))
        alone = [each for each in DELIMITERS if each in text[0]] == [delimiter]
        divided = used == 1 and isinstance(names, list) and len(names) > 1 and all(names)
        plain = divided and (alone or form.delimiter is not None)
        if form.column_names is not None:
            return Header(form.column_names, delimiter, lines.mark(runs[0]), plain)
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
    rest = after(runs, used) or [runs[-1].after(len(runs[-1].lines))]
    return Header(names, delimiter, lines.mark(rest[0]), plain)


def _first_runs(form: Dialect, lines: Lines, sample: int) -> list[Run]:
    """Enough lines to judge by, from the first that is neither skipped nor blank."""
    runs: list[Run] = []
    for run in lines:
        if not runs:
            skipped = max(0, form.skip_lines - run.number)
            rest = islice(enumerate(run.lines), skipped, None)
            first = next((i for i, line in rest if line.strip() or _is_data(form, line)), None)
            if first is None and not run.data:  # What could not be read must not go unsaid.
                return [run]
            runs += [] if first is None else [run.after(first)]
        else:
            runs.append(run)
        count, size = sum(len(r.lines) for r in runs), sum(len(r.data) for r in runs)
        if count > sample or (count > 1 and size > form.max_record_bytes):
            break
    return runs


def _is_data(form: Dialect, blank: str) -> bool:
    """Whether a blank line is a record of empty fields."""
    return form.column_names is not None and (form.delimiter or "\t") in blank


def _delimiter(form: Dialect, text: list[str]) -> str:
    """The one that divides the first line, with the next lines to settle a doubt."""
    dividing = [each for each in DELIMITERS if next(_widths(form, text, each), 0) > 1]
    if len(dividing) > 1:
        steady = [each for each in dividing if len(set(_widths(form, text, each))) == 1]
        if len(steady) != 1:
            options = " or ".join(map(repr, steady or dividing))
            raise _HeaderError(f"the delimiter could be {options}. Pass delimiter")
        return steady[0]
    for each in () if dividing else DELIMITERS:
        below = list(_widths(form, text, each))[1:]
        if 2 * sum(width > 1 for width in below) > len(below) > 1 and below[-1] == below[-2] > 1:
            raise _HeaderError(
                f"this line has one field, but {each!r} divides the next ones. Pass skip_lines "
                "if it is a title, or else delimiter"
            )
    return dividing[0] if dividing else ","


def _widths(form: Dialect, text: list[str], delimiter: str) -> Iterator[int]:
    """The number of fields in each record, up to the first that makes no sense."""
    for start, _, row in form.rows(text, delimiter, last=True):
        if isinstance(row, str):
            break
        if len(row) > 1 or text[start].strip():
            yield len(row)
