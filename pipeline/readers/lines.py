"""The lines of a piece, decoded and numbered. A line ends at LF, CRLF or CR."""

import codecs
import contextlib
import functools
import io
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple

from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.chunk import Failure
from feedline.pipeline.op import Json
from feedline.pipeline.readers.compression import DamageError, Sequential, mistaken_for
from feedline.pipeline.readers.format import (
    BLOCK_BYTES,
    Check,
    Limited,
    Piece,
    bad_record,
    even_cuts,
)
from feedline.pipeline.readers.raw import Raw
from feedline.pipeline.readers.store import File

MAX_COUNTED_BYTES = 1 << 30
"""A piece that starts deeper in its file than this does not read the rest to number its lines."""

_MOST_AT_ONCE = 4 << 20
_GLANCE_BYTES = 4096
_LONG_LINE = 1024
_FEWEST_LINES, _LONG_LINES_BYTES = 16, 512 << 10
"""A block grows to hold so many lines, up to this size."""
_BREAK = re.compile(rb"\r\n?|\n")
_OTHER_BREAKS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
"""`str.splitlines` would cut at these too."""


@dataclass(frozen=True)
class Textual(Limited):
    encoding: str

    def __post_init__(self) -> None:
        super().__post_init__()
        "".encode(self.encoding)  # Refuses a name that is unknown, or no text encoding.
        name = codecs.lookup(self.encoding).name.removesuffix("-sig")
        object.__setattr__(self, "encoding", name)

    @property
    def wide(self) -> bool:
        """Whether line breaks cannot be found without decoding, as in UTF-16."""
        return "\n".encode(self.encoding) != b"\n"

    def seekable(self, file: File) -> bool:
        return not self.wide and super().seekable(file)

    def cuts(self, files: Sequence[File], step: int) -> list[list[int]]:
        return [even_cuts(file.size, step) if self.seekable(file) else [] for file in files]

    def open(self, piece: Piece, check: Check) -> io.BufferedReader:
        opened = super().open(piece, check)
        return io.BufferedReader(Sequential(self._as_utf8(opened))) if self.wide else opened

    def _as_utf8(self, opened: io.BufferedReader) -> Iterator[bytes]:
        try:
            yield from map(str.encode, codecs.iterdecode(iter(opened.read1, b""), self.encoding))
        except UnicodeError as error:
            raise DamageError(f"the text is not {self.encoding} ({error})") from None


class Run(NamedTuple):
    """Consecutive whole lines."""

    offset: int
    number: int
    """Of the first, counted from where the reading began."""
    data: bytes
    lines: list[str]
    problems: dict[int, str]
    """By number. Such a line holds a placeholder."""

    def with_breaks(self) -> list[str]:
        breaks = [each.decode() for each in _BREAK.findall(self.data)] if self.data else ["\n"]
        return list(map(operator.add, self.lines, [*breaks, ""]))

    def after(self, count: int) -> "Run":
        if not count:
            return self
        size = sum(map(len, self.data.splitlines(keepends=True)[:count]))
        rest = self.data[size:], self.lines[count:]
        return Run(self.offset + size, self.number + count, *rest, self.problems)


def joined(runs: list[Run]) -> tuple[list[str], dict[int, str]]:
    """Their lines with the breaks, and their problems."""
    problems = {number: problem for run in runs for number, problem in run.problems.items()}
    return list(chain.from_iterable(map(Run.with_breaks, runs))), problems


def after(runs: list[Run], count: int) -> list[Run]:
    """The runs without their first `count` lines."""
    for index, run in enumerate(runs):
        if count < len(run.lines):
            return [run.after(count), *runs[index + 1 :]]
        count -= len(run.lines)
    return []


class Lines:
    """A mark is a line's offset, and its number if that is known.

    `glancing` says that only the first few lines are wanted.
    """

    def __init__(
        self,
        form: Textual,
        piece: Piece,
        mark: Json,
        check: Check,
        glancing: bool = False,
    ) -> None:
        self._form, self._piece, self._check = form, piece, check
        self._encoding = "utf-8" if form.wide else form.encoding
        self._glancing = glancing
        self._resumed = mark is not None
        # The line that holds the byte before a piece belongs to an earlier piece.
        self._start, self._first = mark or ([piece.start - 1, None] if piece.start else [0, 1])

    def mark(self, run: Run) -> Json:
        return [run.offset, None if self._first is None else self._first + run.number]

    def failure(self, number: int, problem: str) -> Failure:
        file = self._piece.file
        if self._first is None and self._piece.start <= MAX_COUNTED_BYTES:
            self._first = 1 + _breaks_before(file, self._start, self._check)
        if self._first is None:
            return bad_record(file, f"line {number + 1} counting from byte {self._start}", problem)
        return bad_record(file, f"line {self._first + number}", problem)

    def __iter__(self) -> Iterator[Run]:
        skipping = bool(self._piece.start) and not self._resumed
        head = self._piece._replace(end=0)
        opened = self._form.open(head if self._glancing else self._piece, self._check)
        # Bytes of another kind would pass for lines here and there, so every piece looks.
        if skipping and _mistake(self._form.open(head, self._check)):
            return
        if not self._start and (mistake := _mistake(opened)):
            yield self._run(0, 0, mistake)
            return
        number = int(skipping)
        for offset, data in self._whole_lines(opened, skipping):
            run = self._run(offset, number, data)
            number += len(run.lines)
            yield run

    def _run(self, offset: int, number: int, data: bytes | str) -> Run:
        if isinstance(data, str):
            return Run(offset, number, b"", ["?"], {number: data})
        if self._encoding == "utf-8" and (regular := _regular_lines(data)) is not None:
            return Run(offset, number, data, regular, {})
        raw, problems = data.splitlines(), {}
        if self._encoding == "utf-8" and not data.isascii():
            # On any line, because files get joined with cat.
            raw = list(map(bytes.removeprefix, raw, repeat(codecs.BOM_UTF8)))
        lines: list[str] = []
        decoded = map(bytes.decode, raw, repeat(self._encoding))
        while len(lines) < len(raw):
            try:
                lines.extend(decoded)
            except UnicodeDecodeError as error:
                problems[number + len(lines)] = (
                    f"byte {error.start + 1} of the line is not {self._encoding} ({error.reason}). "
                    'If the file has another encoding, name it, as in encoding="cp1252"'
                )
                lines.append(error.object.decode("latin-1"))  # Keeps a CSV record's quotes.
        return Run(offset, number, data, lines, problems)

    def _whole_lines(
        self, opened: io.BufferedReader, skipping: bool
    ) -> Iterator[tuple[int, bytes | str]]:
        """Offsets, each with some whole lines or with what is wrong with one."""
        offset, end, limit = (
            self._start,
            self._piece.end or MAX_POSITION,
            self._form.max_record_bytes,
        )
        held = bytearray()
        most = usual = min(BLOCK_BYTES, limit, _GLANCE_BYTES if self._glancing else limit)
        roomy = usual if self._glancing else min(_LONG_LINES_BYTES, limit)
        try:
            opened.seek(offset)
            while offset < end and (data := _read(opened, most)):
                last = data.rfind(b"\n") + 1
                last = max(last, data.rfind(b"\r", last) + 1)
                first = _first_break(data) if last else None
                if not skipping and len(held) + (first.start() if first else len(data)) > limit:
                    size, held, skipping = len(held), bytearray(), True
                    yield offset, self._form.too_long
                    offset += size
                if skipping:
                    size, skipping = first.end() if first else len(data), first is None
                    offset, data, last = offset + size, data[size:], max(0, last - size)
                if last and offset < end:
                    line_bytes = len(held) + (first.end() if first else 0)
                    whole, held = b"".join([held, memoryview(data)[:last]]), bytearray()
                    if found := _first_break(whole, min(len(whole), end - offset - 1)):
                        whole = whole[: found.end()]
                    yield offset, whole
                    offset += len(whole)
                    most = max(usual, min(_FEWEST_LINES * line_bytes, roomy, end - offset))
                held += data[last:]
                if len(held) > most:  # A long line is read in ever larger steps.
                    most = min(len(held), _MOST_AT_ONCE, limit)
            if held and offset < end:
                yield offset, bytes(held)
        except DamageError as error:
            yield offset, str(error)


def _regular_lines(data: bytes) -> list[str] | None:
    """The lines, if they are good UTF-8 and can be cut as one text."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return None
    if "\ufeff" in text:
        return None
    if "\n" not in text[:_LONG_LINE]:
        return _long_lines(text)
    if "\r" in text:
        return None if any(each in text for each in _OTHER_BREAKS) else text.splitlines()
    lines = text.split("\n")
    return lines if lines[-1] else lines[:-1]


def _long_lines(text: str) -> list[str] | None:
    """`split` looks at one character at a time, and `find` at many."""
    lines, start = [], 0
    while (end := text.find("\n", start)) >= 0:
        lines.append(text[start : end - text.endswith("\r", start, end)])
        start = end + 1
    lines += filter(None, [text[start:]])
    return None if any("\r" in line for line in lines) else lines


def _first_break(data: bytes, start: int = 0) -> re.Match[bytes] | None:
    """`find` is thirty times as fast as the pattern alone, which tells on long lines."""
    found = [index for index in (data.find(b"\n", start), data.find(b"\r", start)) if index >= 0]
    return _BREAK.match(data, min(found)) if found else None


def _mistake(opened: io.BufferedReader) -> str:
    with contextlib.suppress(DamageError):  # The next read raises it again.
        return mistaken_for(opened.peek(1))
    return ""


def _read(opened: io.BufferedReader, most: int) -> bytes:
    """Never half of a CRLF."""
    data = opened.read1(most)
    if data.endswith(b"\r"):
        with contextlib.suppress(DamageError):  # The next read raises it again.
            data += opened.read(opened.peek(1).startswith(b"\n"))
    return data


def _breaks_before(file: File, offset: int, check: Check) -> int:
    count = 0
    for start in range(0, offset, _MOST_AT_ONCE):
        check()
        count += _breaks_in(file, start, min(_MOST_AT_ONCE, offset - start))
    return count


@functools.lru_cache(maxsize=4096)
def _breaks_in(file: File, start: int, size: int) -> int:
    """Remembered, or each piece with a bad record would read all the earlier ones again."""
    raw = Raw(file, 0, lambda: None)
    raw.seek(start)
    data = raw.read(size + 1) or b""
    return data.count(b"\n", 0, size) + data.count(b"\r", 0, size) - data.count(b"\r\n")
