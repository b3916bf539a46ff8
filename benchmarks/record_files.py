"""The same records in each file format, and the plainest Python loop that parses each."""

import csv
import io
import json
import os
import random
import struct
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from photos import FOLDER_VARIABLE

FILES = 8
ROWS_PER_FILE = 40_000
SAMPLES_PER_FILE = 1000
EXAMPLES_PER_FILE = 4000  # Ray parses them slowly, and gives nothing until a file is done.
IMAGE_BYTES = 16_000

Rows = list[dict[str, Any]]


def paths(form: str) -> list[str]:
    """The files, which the first trial to need them writes for the whole run."""
    files = [Path(os.environ[FOLDER_VARIABLE], f"{index}.{form}") for index in range(FILES)]
    if not files[-1].exists():
        data = _WRITERS[form](_rows())
        for file in files:
            file.write_bytes(data)
    return [str(file) for file in files]


def sized_paths(form: str, nbytes: int) -> list[str]:
    """Files of records of about `nbytes`. Those of TFRecord hold plain text."""
    files = [Path(os.environ[FOLDER_VARIABLE], f"{nbytes}-{i}.{form}") for i in range(FILES)]
    if not files[-1].exists():
        rows = _rows(max(2, min(ROWS_PER_FILE, 10**7 // nbytes)), words=1 + nbytes // 7)
        writers = _WRITERS | {
            "tar": partial(_tar, image_bytes=nbytes),
            "tfrecord": lambda rows: _framed(row["text"].encode() for row in rows),
        }
        files[0].write_bytes(writers[form](rows))
        for file in files[1:]:
            file.hardlink_to(files[0])
    return [str(file) for file in files]


def _rows(count: int = ROWS_PER_FILE, words: int = 30) -> Rows:
    rng = random.Random(0)
    vocabulary = [rng.randbytes(rng.randrange(1, 6)).hex() for _ in range(5000)]
    return [
        {
            "id": i,
            "label": i % 10,
            "score": rng.random(),
            "text": " ".join(rng.choices(vocabulary, k=words)),
        }
        for i in range(count)
    ]


def _csv(rows: Rows) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue().encode()


def _parquet(rows: Rows) -> bytes:
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=10_000)
    return file.getvalue()


def _tar(rows: Rows, image_bytes: int = IMAGE_BYTES) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for row in rows[:SAMPLES_PER_FILE]:
            for extension, data in ("cls", b"%d" % row["label"]), ("bin", bytes(image_bytes)):
                member = tarfile.TarInfo(f"{row['id']:06}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def _tfrecord(rows: Rows) -> bytes:
    records = []
    for row in rows[:EXAMPLES_PER_FILE]:
        example = example_class()()
        example.features.feature["id"].int64_list.value.append(row["id"])
        example.features.feature["text"].bytes_list.value.append(row["text"].encode())
        records.append(example.SerializeToString())
    return _framed(records)


def _framed(records: Iterable[bytes]) -> bytes:
    from google_crc32c import value as crc

    parts = []
    for data in records:
        for part in struct.pack("<Q", len(data)), data:
            parts += part, _checksum(crc(part))
    return b"".join(parts)


def _checksum(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def example_class() -> Any:
    from tensorflow.core.example.example_pb2 import Example

    return Example


def parse_example(record: bytes, example: Callable[[], Any] = example_class) -> dict[str, Any]:
    features = example().FromString(record).features.feature
    return {"id": features["id"].int64_list.value[0], "text": features["text"].bytes_list.value[0]}


_WRITERS: dict[str, Callable[[Rows], bytes]] = {
    "text": lambda rows: "".join(row["text"] + "\n" for row in rows).encode(),
    "jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "csv": _csv,
    "parquet": _parquet,
    "tar": _tar,
    "tfrecord": _tfrecord,
}
FORMATS = list(_WRITERS)


def parse(form: str, path: str, plain_records: bool = False) -> Iterator[Any]:
    if form == "parquet":
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024, use_threads=False):
            yield from batch.to_pylist()
    elif form == "tar":
        yield from _parse_tar(path)
    elif form == "tfrecord":
        records = _parse_tfrecord(path)
        yield from records if plain_records else map(parse_example, records)
    else:
        csv.field_size_limit(2**30)
        with open(path, encoding="utf-8", newline="") as file:
            line_parser = json.loads if form == "jsonl" else str.rstrip
            yield from csv.DictReader(file) if form == "csv" else map(line_parser, file)


def _parse_tar(path: str) -> Iterator[dict[str, Any]]:
    sample: dict[str, Any] = {}
    with tarfile.open(path) as tar:
        for member in tar:
            key, _, extension = member.name.partition(".")
            if sample.setdefault("__key__", key) != key:
                yield sample
                sample = {"__key__": key}
            sample[extension] = tar.extractfile(member).read()
    yield sample


def _parse_tfrecord(path: str) -> Iterator[bytes]:
    from google_crc32c import value as crc

    with open(path, "rb") as file:
        while length := file.read(8):
            assert file.read(4) == _checksum(crc(length))
            data = file.read(int.from_bytes(length, "little"))
            assert file.read(4) == _checksum(crc(data))
            yield data
