"""WebDataset: a tar file in which consecutive members that share a name make one record."""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.chunk import Failure
from feedline.pipeline.op import Json
from feedline.pipeline.readers.compression import DamageError, mistaken_for
from feedline.pipeline.readers.format import BLOCK_BYTES, Blocks, Check, Piece, bad_record
from feedline.pipeline.readers.walked import Walked

_MAX_HEADER_BYTES = 1 << 20
_PLAIN_HEADER = re.compile(
    rb"(.{100}).{24}([0-7]{11})[\0 ].{12}([0-7]{6})\0 0.{188}\0.{166}", re.DOTALL
)
"""Name, size, checksum, the type of a plain file, and no prefix to the name."""


class _Member(NamedTuple):
    """With no key, a stretch of damage, which may have held any members."""

    offset: int
    key: str | None
    extension: str = ""
    data: bytes = b""
    problem: str = ""


@dataclass(frozen=True)
class Tar(Walked):
    name = "from_tar"
    typical_bytes = 10_000
    max_walked = 10_000

    def starts(self, opened: io.BufferedReader) -> Iterator[int]:
        before = None
        for offset, info in iter(_Headers(opened).next, None):
            if isinstance(info, str):
                raise DamageError
            if (named := _key_and_extension(info)) and named[0] != before:
                before = named[0]
                yield offset

    def blocks(self, piece: Piece, mark: Json, check: Check) -> Blocks:
        """A mark is an offset, and the fields of the last whole record before it.

        A record beside damage may have lost members to it, and is kept only if it has those fields.
        """
        mark = mark or [piece.start, []]
        start, usual = mark
        records: list[Any] = []
        group: list[_Member] = []
        after_damage = False
        for member in self._members(self.open(piece, check), start, piece.end):
            if group and member.key == group[0].key:
                group.append(member)
                continue
            damage = member.key is None and bool(member.problem)
            if group:
                record = _record(piece, group)
                if isinstance(record, Failure):
                    records.append(record)
                elif not (damage or after_damage) or (usual and record.keys() >= set(usual)):
                    records.append(record)
                    usual = list(record)
                after_damage = False
            group = [] if member.key is None else [member]
            if damage:
                records.append(bad_record(piece.file, f"byte {member.offset}", member.problem))
                after_damage = True
            elif group and not after_damage and member.offset - mark[0] >= BLOCK_BYTES:
                yield mark, records
                mark, records = [member.offset, usual], []
        yield mark, records

    def _members(
        self, opened: io.BufferedReader, offset: int, end: int | None
    ) -> Iterator[_Member]:
        """The members that belong to records, and last one with no key."""
        headers = _Headers(opened)
        key, size, damage = None, 0, ""
        try:
            opened.seek(offset)
            while (found := headers.next()) is not None and found[0] != end:
                offset, info = found
                if isinstance(info, str):
                    yield _Member(offset, None, problem=info)
                    continue
                if named := _key_and_extension(info):
                    member = _Member(offset, *named)
                    key, size = member.key, info.size + size * (key == member.key)
                    if not info.isreg() or info.issparse():
                        problem = "it is no plain file. Use tar --dereference --hard-dereference"
                        yield member._replace(problem=problem)
                    elif size > self.max_record_bytes:
                        yield member._replace(problem=self.too_long)
                    elif isinstance(data := _data(opened, info.size), bytes):
                        yield _Member(offset, key, member.extension, data)
                    else:
                        yield member._replace(problem=data)
                        break
        except DamageError as error:
            offset, damage = headers.offset or offset, str(error)
        yield _Member(offset, None, problem=damage)


def _key_and_extension(info: tarfile.TarInfo) -> tuple[str, str] | None:
    """None for what belongs to no record: a folder, a hidden file or one with no extension."""
    folder, slash, base = info.name.rpartition("/")
    stem, dot, extension = base.partition(".")
    return (folder + slash + stem, extension.lower()) if stem and dot and not info.isdir() else None


def _data(opened: io.BufferedReader, size: int) -> bytes | str:
    try:
        data = opened.read(size)
    except DamageError as error:
        return str(error)
    return data if len(data) == size else "the file is cut off"


def _record(piece: Piece, members: list[_Member]) -> dict[str, Any] | Failure:
    record: dict[str, Any] = {"__key__": members[0].key}
    for offset, key, extension, data, problem in members:
        if problem or extension in record:
            problem = problem or "an earlier member has this name. Give each record its own key"
            return bad_record(piece.file, f"byte {offset}, member {key}.{extension}", problem)
        record[extension] = data
    return record


def _plain_header(block: bytes) -> tarfile.TarInfo | None:
    """A sound header of a plain file with a short name, far quicker than tarfile reads it."""
    found = _PLAIN_HEADER.fullmatch(block)
    if found is None:
        return None
    name, size, checksum = found.groups()
    # Adler's low half is a quick sum of the bytes, exact below 65,521; tarfile has the rest.
    total = zlib.adler32(block, 0) & 0xFFFF
    if int(checksum, 8) != total - sum(block[148:156]) + 8 * ord(" "):
        return None
    info = tarfile.TarInfo(name.partition(b"\0")[0].decode(errors="surrogateescape"))
    info.size = int(size, 8)
    return info


class _Headers:
    """Parses with tarfile, but not through TarFile.next, which takes damage for the end."""

    def __init__(self, opened: io.BufferedReader) -> None:
        self.offset = 0
        """Of the next header, once one has been read."""
        self._opened = opened
        self._last = self._unread = b""
        empty = io.BytesIO(bytes(tarfile.BLOCKSIZE))  # The constructor reads a first header.
        self._tar = tarfile.TarFile(fileobj=empty, encoding="utf-8")
        self._tar.fileobj = self  # type: ignore[assignment]
        self._in_damage = False

    def tell(self) -> int:
        return self._opened.tell()

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.HeaderError("an extended header is too long")
        self._last, self._unread = self._unread or self._opened.read(size), b""
        return self._last

    def next(self) -> tuple[int, tarfile.TarInfo | str] | None:
        """The next header or the start of some damage. Zeros are passed, as archives get joined."""
        ended = not self.offset and not self.tell()
        if self.offset:
            self._opened.seek(self.offset)
        while True:
            self.offset = offset = self._opened.tell()
            self._unread = self._opened.read(tarfile.BLOCKSIZE)
            if not self._unread:
                if ended or self._in_damage:
                    return None
                raise DamageError("the file is cut off")
            if plain := _plain_header(self._unread):
                self._unread, self._in_damage = b"", False
                self.offset += tarfile.BLOCKSIZE + plain.size + -plain.size % tarfile.BLOCKSIZE
                return offset, plain
            try:
                info = tarfile.TarInfo.fromtarfile(self._tar)
                if info.size < 0:
                    raise tarfile.HeaderError("a size is negative")
            except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
                if not offset and (mistake := mistaken_for(self._last)):
                    raise DamageError(mistake) from None
                ended = not self._last.strip(b"\0") and isinstance(error, tarfile.HeaderError)
                if not ended and not self._in_damage:
                    self._in_damage, self.offset = True, self.tell()
                    return (
                        offset,
                        f"a header is corrupt or cut off, or this is no tar file ({error})",
                    )
            else:
                self._in_damage, self.offset = False, min(self._tar.offset, MAX_POSITION)
                return offset, info
