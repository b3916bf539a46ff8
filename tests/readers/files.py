"""Files in each format, written by that format's own library, and checks that any reader passes."""

import csv
import gzip
import io
import json
import random
import struct

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
import zstandard
from harness import outcomes

import feedline as fl

COMPRESS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}
_WORDS = ["a", "Zoë", "日本語", "two words", 'say "hi"', "x,y", "x;y", "\t", "\u2028", "\x0c", "\\"]


def _sentence(rng, words=_WORDS):
    return "".join(rng.choices(words, k=rng.randrange(6)))


def csv_bytes(rows, **dialect):
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet_bytes(rows, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **{"row_group_size": 7, **options})
    return file.getvalue()


def tar_bytes(samples, **options):
    file = io.BytesIO()
    with webdataset.TarWriter(file, encoder=False, **{"mtime": 0, **options}) as writer:
        for sample in samples:
            writer.write(sample)
    return file.getvalue()


def tfrecord_bytes(records):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in records)


_RECORDS = {
    "text": lambda i, rng: f"{i} {_sentence(rng)}",
    "jsonl": lambda i, rng: {"id": i, "text": _sentence(rng), "more": [rng.random(), None]},
    "csv": lambda i, rng: {
        "id": str(i),
        "text": _sentence(rng, [*_WORDS, "\n", "\r\n", "\n1,b\n"]),
    },
    "parquet": lambda i, rng: {
        "id": i,
        "text": _sentence(rng) or None,
        "tokens": list(range(i % 4)),
        "nested": {"x": rng.random(), "raw": rng.randbytes(3)},
    },
    "tar": lambda i, rng: {
        "__key__": f"v1.0/{i}",
        "cls": b"%d" % i,
        "seg.png": rng.randbytes(i * 9),
    },
    "tfrecord": lambda i, rng: b"%d " % i + rng.randbytes(rng.randrange(40)),
}
WRITE = {
    "text": lambda lines: "".join(f"{line}\n" for line in lines).encode(),
    "jsonl": lambda rows: WRITE["text"](json.dumps(row, ensure_ascii=False) for row in rows),
    "csv": csv_bytes,
    "parquet": parquet_bytes,
    "tar": tar_bytes,
    "tfrecord": tfrecord_bytes,
}
FORMATS = list(WRITE)


def records_of(form, count):
    rng = random.Random(count)
    return [_RECORDS[form](i, rng) for i in range(count)]


def read(form, pattern, **options):
    return getattr(fl.Dataset, f"from_{form}")(pattern, **options)


def written(path, data):
    path.write_bytes(data)
    return path


def pieces_in(dataset):
    return dataset._op.input.length


def unordered(records):
    return sorted(map(repr, records))


def good_and_bad(dataset):
    results = outcomes(dataset)
    bad = [each for each in results if isinstance(each, tuple)]
    return [each for each in results if not isinstance(each, tuple)], [each[1] for each in bad]


def restored_everywhere(make):
    """The outcomes of `make()`, which must be the same after a restore at any of them."""
    whole, iterator = outcomes(make()), iter(make())
    for position in range(len(whole) + 1):
        resumed = iter(make())
        resumed.load_state_dict(json.loads(json.dumps(iterator.state_dict())))
        assert outcomes(resumed, 12) == whole[position : position + 12], position
        outcomes(iterator, 1)
    return whole
