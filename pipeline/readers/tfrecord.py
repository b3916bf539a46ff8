"""TFRecord: a length, its checksum, the data and its checksum, again and again."""

import io
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.op import Json
from feedline.pipeline.readers.compression import DamageError, mistaken_for
from feedline.pipeline.readers.extras import require
from feedline.pipeline.readers.format import BLOCK_BYTES, Blocks, Check, Piece, bad_record
from feedline.pipeline.readers.store import File
from feedline.pipeline.readers.walked import Walked

_HEADER = struct.Struct("<QI")
_FOOTER = 4
_COULD_BE_HEADER = re.compile(rb"(?=(.{4}\0{4}(?!\0{4}).{4}))", re.DOTALL)
_CUT_OFF = "the record is cut off"


@dataclass(frozen=True)
class TfRecord(Walked):
    name = "from_tfrecord"
    max_walked = 200_000

    def require_packages(self, files: Sequence[File]) -> None:
        super().require_packages(files)
        require("google_crc32c")

    def starts(self, opened: io.BufferedReader) -> Iterator[int]:
        crc, offset = require("google_crc32c").value, 0
        while header := opened.read(_HEADER.size):
            if (length := _length(header, crc)) is None:
                raise DamageError
            yield offset
            offset = opened.seek(min(offset + _HEADER.size + length + _FOOTER, MAX_POSITION))

    def blocks(self, piece: Piece, mark: Json, check: Check) -> Blocks:
        crc, opened = require("google_crc32c").value, self.open(piece, check)
        read, limit = opened.read, self.max_record_bytes
        offset = start = mark or piece.start
        records: list[Any] = []
        lengths: dict[bytes, int | None] = {}  # Headers repeat, and a look-up beats a checksum.

        def fail(problem: str) -> None:
            records.append(bad_record(piece.file, f"byte {offset}", problem))

        try:
            opened.seek(offset)
            header = b""
            while offset != piece.end and (header := header or read(_HEADER.size)):
                if header not in lengths:
                    lengths[header] = _length(header, crc)
                length = lengths[header]
                if length is None:
                    if not offset and (mistake := mistaken_for(header)):
                        raise DamageError(mistake)
                    if len(header) < _HEADER.size:
                        raise DamageError(_CUT_OFF)
                    fail("the record's length fails its checksum: corrupt, or not TFRecord")
                    header = _next_header(opened, header, crc)
                    offset = opened.tell() - len(header)
                    continue
                if length > limit:
                    fail(self.too_long)
                    yield start, records
                    start, records = offset + _HEADER.size + length + _FOOTER, []
                    opened.seek(min(start, MAX_POSITION))
                else:
                    data, footer = read(length), read(_FOOTER)
                    if len(footer) < _FOOTER:
                        raise DamageError(_CUT_OFF)
                    if _masked(crc(data)) == int.from_bytes(footer, "little"):
                        records.append(data)
                    else:
                        fail("the record's data fails its checksum")
                offset, header = offset + _HEADER.size + length + _FOOTER, b""
                if offset - start >= BLOCK_BYTES:
                    yield start, records
                    start, records = offset, []
                    if len(lengths) > 1024:
                        lengths.clear()
        except DamageError as error:
            fail(str(error))
        yield start, records


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes, crc: Callable[[bytes], int]) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _masked(crc(header[:8])) else None


def _next_header(opened: io.BufferedReader, bad: bytes, crc: Callable[[bytes], int]) -> bytes:
    """Reads up to the end of the next sound header, and gives it. Empty if there is none."""
    tail = bad[1:]
    while ahead := opened.peek(1):
        for found in _COULD_BE_HEADER.finditer(tail + ahead):
            if _length(found[1], crc) is not None:
                opened.read(found.end(1) - len(tail))
                return found[1]
        tail = (tail + opened.read(len(ahead)))[1 - _HEADER.size :]
    return b""
