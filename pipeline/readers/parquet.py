"""Parquet, cut between row groups."""

import bisect
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from feedline.pipeline.chunk import Failure
from feedline.pipeline.op import Json
from feedline.pipeline.readers.compression import DamageError
from feedline.pipeline.readers.extras import require
from feedline.pipeline.readers.format import (
    BLOCK_BYTES,
    Blocks,
    Check,
    Format,
    Piece,
    bad_record,
    even_cuts,
)
from feedline.pipeline.readers.raw import Raw
from feedline.pipeline.readers.store import File
from feedline.pipeline.rows import Items, Rows, joined

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 1024
_REMOTE_BUFFER_BYTES = 1 << 20
_FOOTERS_AT_ONCE = 16


@dataclass(frozen=True)
class Parquet(Format):
    name = "from_parquet"
    unit = "row group"
    typical_bytes = 100

    columns: tuple[str, ...] | None
    batch_size: int | None

    def require_packages(self, files: Sequence[File]) -> None:
        require("pyarrow.parquet")

    def cuts(self, files: Sequence[File], step: int) -> list[list[int]]:
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as threads:
            return list(threads.map(lambda file: self._cuts(file, step), files))

    def _cuts(self, file: File, step: int) -> list[int]:
        try:
            metadata = require("pyarrow.parquet").read_metadata(Raw(file, 0, lambda: None))
        except _corruption():
            return []  # Reading it will say what is wrong, in its place.
        groups = range(metadata.num_row_groups)
        ends = list(accumulate(metadata.row_group(group).num_rows for group in groups))
        if not metadata.num_rows:
            return []
        rows = even_cuts(metadata.num_rows, max(1, metadata.num_rows * step // file.size))
        return sorted({bisect.bisect_right(ends, row) for row in rows} - {0})

    def blocks(self, piece: Piece, mark: Json, check: Check) -> Blocks:
        """A mark is a row group and a batch in it."""
        first, skipped = mark or [piece.start, 0]
        with contextlib.ExitStack() as stack:
            try:
                source = self._source(piece, check, stack)
                if not source.seek(0, os.SEEK_END):
                    return
                parquet = require("pyarrow.parquet").ParquetFile(
                    source,
                    buffer_size=BLOCK_BYTES if piece.file.store.local else _REMOTE_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                names = parquet.schema_arrow.names
            except _corruption() as error:
                problem = f"the file is corrupt or cut off, or is not Parquet ({error})"
            else:
                problem = self._column_problem(names)
            if problem:
                yield None, [] if piece.start else [bad_record(piece.file, "footer", problem)]
                return
            for group in range(first, piece.end or parquet.num_row_groups):
                yield from self._group(piece.file, parquet, group, skipped * (group == first))

    def _source(self, piece: Piece, check: Check, stack: contextlib.ExitStack) -> Any:
        # pandas suggests "a.parquet.gzip" for a file that is compressed only within.
        if self.compression_of(piece.file) is None or Raw(piece.file, 0, check).read(4) == b"PAR1":
            return Raw(piece.file, 0, check)
        unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self.open(piece, check), unpacked)
        return unpacked

    def _column_problem(self, names: list[str]) -> str:
        for name in self.columns or names:
            if name not in names:
                return f"there is no column {name!r}. The columns are {names}"
            if names.count(name) > 1:
                return f"two columns are named {name!r}. Leave them out with columns"
        return ""

    def _group(self, file: File, parquet: Any, group: int, skipped: int) -> Blocks:
        metadata = parquet.metadata.row_group(group)
        fitting = _BATCH_BYTES * metadata.num_rows // max(1, metadata.total_byte_size)
        step = self.batch_size or 1
        size = max(1, min(_BATCH_ROWS, fitting) // step) * step
        columns = self.columns and list(self.columns)
        index = skipped
        corruption = _corruption()  # Now, as this may be closed while the interpreter exits.
        try:
            batches = parquet.iter_batches(size, [group], columns, use_threads=False)
            for batch in islice(batches, skipped, None):
                chosen = batch.select(columns) if columns else batch
                yield [group, index], self._records(file, chosen, group, index * size)
                index += 1
        except corruption as error:
            problem = f"the rest of the row group is corrupt ({str(error).strip()})"
            yield [group, index], [_bad_row(file, group, index * size, problem)]

    def _records(self, file: File, batch: Any, group: int, first: int) -> Items:
        step = self.batch_size or 1
        try:
            return _batches(batch, step) if self.batch_size else _rows(batch)
        except (ValueError, OverflowError) as error:
            if len(batch) <= step:
                return [_bad_row(file, group, first, f"a value has no form in Python ({error})")]
        starts = range(0, len(batch), step)
        return joined([self._records(file, batch.slice(i, step), group, first + i) for i in starts])


@functools.lru_cache(maxsize=256)
def _is_number(kind: Any) -> bool:
    types = require("pyarrow").types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _values(column: Any) -> Any:
    whole = _is_number(column.type) and not column.null_count
    return column.to_numpy(zero_copy_only=False) if whole else column.to_pylist()


def _rows(batch: Any) -> Items:
    if not batch.num_columns:
        return [{} for _ in range(len(batch))]
    return Rows(tuple(batch.schema.names), list(map(_values, batch.columns)))


def _batches(batch: Any, size: int) -> list[dict[str, Any]]:
    starts = range(0, len(batch), size)
    batches: list[dict[str, Any]] = [{} for _ in starts]
    for name, column in zip(batch.schema.names, batch.columns):
        values = _values(column)
        for each, start in zip(batches, starts):
            part = values[start : start + size]
            if column.null_count and _is_number(column.type) and None not in part:
                part = column.slice(start, size).to_numpy(zero_copy_only=False)
            each[name] = part.copy()
    return batches


def _bad_row(file: File, group: int, row: int, problem: str) -> Failure:
    return bad_record(file, f"row group {group}, row {row}", problem)


def _corruption() -> tuple[type[Exception], ...]:
    """Storage errors are ServiceError by now, so an OSError is pyarrow's word for bad data."""
    arrow = require("pyarrow")
    return arrow.ArrowInvalid, arrow.ArrowNotImplementedError, OSError, UnicodeError, DamageError
