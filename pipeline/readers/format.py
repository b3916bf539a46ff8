"""The contract of a file format: how to cut a file into pieces, and how to read one."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from feedline.pipeline import checks
from feedline.pipeline.chunk import Failure
from feedline.pipeline.op import Json
from feedline.pipeline.readers.compression import Sequential, compression_of, decompressed
from feedline.pipeline.readers.extras import require
from feedline.pipeline.readers.raw import Raw
from feedline.pipeline.readers.store import File, redacted
from feedline.pipeline.rows import Items

BLOCK_BYTES = 64 << 10
"""About how much is parsed at once. Every open piece holds this much, as Python objects."""

MAX_RECORD_BYTES = 64 << 20

Blocks = Iterator[tuple[Json, Items]]
"""Lists of records, each after a mark from which reading gives that list's first record next."""

Check = Callable[[], None]


class Piece(NamedTuple):
    """The records that begin in a range of a file's bytes, or else a range of its row groups."""

    file: File
    start: int = 0
    end: int | None = None
    """None in a file's last piece."""


@dataclass(frozen=True)
class Format(ABC):
    """The fields are the options that decide what the records are, so a state pins them all."""

    name: ClassVar[str]
    """The method that users call."""
    unit: ClassVar[str] = "byte"
    typical_bytes: ClassVar[int] = 200
    """Of a record. Only the default number of lanes rests on this guess."""

    compression: str | None

    def __post_init__(self) -> None:
        checks.one_of("compression", self.compression, "auto", "gzip", "zstd", None)

    @abstractmethod
    def blocks(self, piece: Piece, mark: Json, check: Check) -> Blocks:
        """Reads from a mark, or with None from the start. Only storage errors are raised."""

    def cuts(self, files: Sequence[File], step: int) -> list[list[int]]:
        """For each file, where its pieces after the first start, about `step` bytes apart."""
        return [[] for _ in files]

    def require_packages(self, files: Sequence[File]) -> None:
        if any(self.compression_of(file) == "zstd" for file in files):
            require("zstandard")

    def compression_of(self, file: File) -> str | None:
        return compression_of(redacted(file.path), self.compression)

    def seekable(self, file: File) -> bool:
        return self.compression_of(file) is None

    def scannable(self, file: File) -> bool:
        """Whether every trainer can afford to look through the file for places to cut it."""
        return file.store.local and self.seekable(file)

    def open(self, piece: Piece, check: Check) -> io.BufferedReader:
        """The piece's whole file, decompressed."""
        until = piece.file.size if piece.end is None else piece.end
        compression = self.compression_of(piece.file)
        stored: io.BufferedReader = io.BufferedReader(Raw(piece.file, until, check), BLOCK_BYTES)
        if compression is None:
            return stored
        return io.BufferedReader(Sequential(decompressed(stored, compression)), BLOCK_BYTES)


@dataclass(frozen=True)
class Limited(Format):
    """A format whose records can be refused for their size before they are read."""

    max_record_bytes: int

    def __post_init__(self) -> None:
        super().__post_init__()
        limit = checks.integer("max_record_bytes", self.max_record_bytes, 1)
        object.__setattr__(self, "max_record_bytes", limit)

    @property
    def too_long(self) -> str:
        return (
            f"the record is over the limit of {self.max_record_bytes:,} bytes. If it is sound, "
            "raise max_record_bytes"
        )


def bad_record(file: File, where: str, problem: str) -> Failure:
    return Failure(ValueError(f"{file.name}, {where}: {problem}."))


def even_cuts(size: int, step: int) -> list[int]:
    """Cuts into equal parts of at least `step`.

    >>> even_cuts(100, 30)
    [33, 66]
    """
    count = size // step
    return [size * i // count for i in range(1, count)]
