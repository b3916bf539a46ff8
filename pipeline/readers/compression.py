"""Reading through gzip and zstd."""

import io
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from feedline.pipeline.readers.extras import require
from feedline.pipeline.readers.raw import Seekable

_BY_EXTENSION = {
    **dict.fromkeys([".gz", ".gzip", ".tgz"], "gzip"),
    **dict.fromkeys([".zst", ".zstd", ".tzst"], "zstd"),
}
_COMPRESSED = 'name it *{} or pass compression="{}"'
_SIGNATURES = {
    b"\x1f\x8b\x08": "gzip data: " + _COMPRESSED.format(".gz", "gzip"),
    b"\x28\xb5\x2f\xfd": "zstd data: " + _COMPRESSED.format(".zst", "zstd"),
    b"BZh91AY&SY": "bzip2 data: unpack it, or compress it with gzip or zstd",
    b"\xfd7zXZ\0": "xz data: unpack it, or compress it with gzip or zstd",
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack or export it",
    b"PAR1\x15": "Parquet: use from_parquet",
    b"\xff\xfe\0\0": 'UTF-32 text: pass encoding="utf-32"',
    b"\xff\xfe": 'UTF-16 text: pass encoding="utf-16"',
    b"\xfe\xff": 'UTF-16 text: pass encoding="utf-16"',
}


class DamageError(Exception):
    """Nothing more can be read from this file."""


def compression_of(name: str, given: str | None) -> str | None:
    return _BY_EXTENSION.get(os.path.splitext(name)[1].lower()) if given == "auto" else given


def mistaken_for(head: bytes) -> str:
    """What a file that begins with `head` is, and what to do about it, if it is of a known kind."""
    return next((f"the file is {v}" for k, v in _SIGNATURES.items() if head.startswith(k)), "")


def decompressed(source: io.BufferedIOBase, compression: str) -> Iterator[bytes]:
    """Every member or frame. The parts are always the same, so damage always costs the same."""
    begin: Callable[[], Any]
    # The steps are small enough that none can expand to more than 17 MB.
    if compression == "gzip":
        begin, step, errors = lambda: zlib.decompressobj(zlib.MAX_WBITS | 16), 16 << 10, zlib.error
    else:
        zstd = require("zstandard")  # Its stream_reader takes a cut-off frame for the end.
        begin = zstd.ZstdDecompressor(max_window_size=1 << 31).decompressobj
        step, errors = 512, zstd.ZstdError
    member, data = None, b""
    while data := data or source.read(step):
        if member is None and not (data := data.lstrip(b"\0")):  # Padding, as tape tools leave.
            continue
        member = member or begin()
        try:
            yield member.decompress(data)
        except errors as error:
            raise DamageError(f"the data is corrupt, or is not {compression} ({error})") from None
        member, data = (None, member.unused_data) if member.eof else (member, b"")
    if member is not None:
        raise DamageError(f"the {compression} data is cut off")


class Sequential(Seekable):
    """A file object over parts that come in order. It seeks forward only, by reading."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts
        self._part = memoryview(b"")
        self._damage = ""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + self.position * (whence == os.SEEK_CUR)
        assert target >= self.position and whence != os.SEEK_END
        while self.position < target and self._take(target - self.position):
            pass
        return self.position

    def readinto(self, buffer: Any) -> int:
        taken = self._take(len(buffer))
        buffer[: len(taken)] = taken
        return len(taken)

    def _take(self, most: int) -> memoryview:
        try:
            self._part = self._part or memoryview(next(filter(None, self._parts), b""))
        except DamageError as error:
            self._damage = str(error)
        if self._damage:
            raise DamageError(self._damage)
        taken, self._part = self._part[:most], self._part[most:]
        self.position += len(taken)
        return taken
