import subprocess
import sys
from importlib.util import find_spec

import pytest
from readers.files import (
    good_and_bad,
    pieces_in,
    read,
    restored_everywhere,
    tfrecord_bytes,
    unordered,
    written,
)

from feedline.pipeline.readers.tfrecord import TfRecord

RECORDS = [b"%03d" % i * 4 for i in range(20)]
RECORD_BYTES = 12 + 12 + 4

_TENSORFLOW = """
import sys, tensorflow as tf
for name, compression in ("a.tfrecord", ""), ("b.tfrecord.gz", "GZIP"):
    with tf.io.TFRecordWriter(f"{sys.argv[1]}/{name}", compression) as writer:
        for i in range(60):
            writer.write(bytes(range(i)))
"""


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_files_from_tensorflow_read_back(tmp_path, small_pieces):
    subprocess.run([sys.executable, "-c", _TENSORFLOW, tmp_path], check=True)
    records = [bytes(range(i)) for i in range(60)]
    assert (tmp_path / "a.tfrecord").read_bytes() == tfrecord_bytes(records)
    assert restored_everywhere(lambda: read("tfrecord", tmp_path / "*")) == records * 2
    for lanes in 2, 5:
        loader = read("tfrecord", tmp_path / "*").distribute("inline", lanes=lanes)
        assert unordered(loader) == unordered(records * 2)


@pytest.mark.parametrize("piece", [50, 10**6])
@pytest.mark.parametrize("byte", [0, 7, 9, 12, 27])
def test_a_flipped_bit_costs_only_its_record(tmp_path, small_pieces, byte, piece):
    small_pieces(piece)
    data = bytearray(tfrecord_bytes(RECORDS))
    data[9 * RECORD_BYTES + byte] ^= 0x40
    path = written(tmp_path / "a", data)
    results = restored_everywhere(lambda: read("tfrecord", path))
    assert results[:9] + results[10:] == RECORDS[:9] + RECORDS[10:]
    assert f"{path}, byte {9 * RECORD_BYTES}: " in results[9][1] and "checksum" in results[9][1]


@pytest.mark.parametrize("kept", [1, 11, 12, 20, 27])
def test_a_cut_off_record_is_named(tmp_path, small_pieces, kept):
    path = written(tmp_path / "a", tfrecord_bytes(RECORDS)[: 19 * RECORD_BYTES + kept])
    message = f"{path}, byte {19 * RECORD_BYTES}: the record is cut off."
    assert good_and_bad(read("tfrecord", path)) == (RECORDS[:19], [message])


def test_records_that_hold_records_are_not_cut(tmp_path, small_pieces):
    records = [tfrecord_bytes(RECORDS), b""] * 5
    assert list(read("tfrecord", written(tmp_path / "a", tfrecord_bytes(records)))) == records


def test_too_many_records_are_not_walked(tmp_path, small_pieces, monkeypatch):
    path = written(tmp_path / "a", tfrecord_bytes(RECORDS))
    assert pieces_in(read("tfrecord", path)) == 2
    monkeypatch.setattr(TfRecord, "max_walked", 5)
    assert pieces_in(read("tfrecord", path)) == 1


def test_a_record_past_the_limit_is_passed_over(tmp_path, small_pieces):
    path = written(tmp_path / "a", tfrecord_bytes([b"a", bytes(101), bytes(100)]))
    first, (_, message), last = restored_everywhere(
        lambda: read("tfrecord", path, max_record_bytes=100)
    )
    assert (first, last) == (
        b"a",
        bytes(100),
    ) and "byte 17: the record is over the limit" in message
