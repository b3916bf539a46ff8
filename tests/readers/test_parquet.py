import datetime
import decimal
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.files import (
    good_and_bad,
    parquet_bytes,
    read,
    records_of,
    restored_everywhere,
    written,
)

ROWS = records_of("parquet", 21)


def test_values_are_those_that_pyarrow_gives(tmp_path):
    columns = {
        "big": pa.array([2**64 - 1, 0], pa.uint64()),
        "gap": [None, 2**60 + 1],
        "single": pa.array([0.1, 2], pa.float32()),
        "flag": [True, False],
        "text": ["é", ""],
        "raw": [b"\0", None],
        "when": [datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)] * 2,
        "money": [decimal.Decimal("1.10")] * 2,
        "kind": pa.array(["a", None]).dictionary_encode(),
        "lists": [[1, None], None],
        "tokens": [[1, 2], []],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a")
    assert repr(list(read("parquet", tmp_path / "a"))) == repr(pa.table(columns).to_pylist())


def test_columns_come_in_the_order_asked_for(tmp_path):
    path = written(tmp_path / "a", parquet_bytes(ROWS))
    rows = list(read("parquet", path, columns=["nested", "id"]))
    assert repr(rows) == repr([{"nested": row["nested"], "id": row["id"]} for row in ROWS])
    with pytest.raises(ValueError, match=r"no column 'label'. The columns are \['id', 'text'"):
        list(read("parquet", path, columns=["id", "label"]))


def test_a_gzip_name_may_mean_only_the_compression_within(tmp_path):
    path = written(tmp_path / "a.parquet.gzip", parquet_bytes(ROWS, compression="gzip"))
    assert list(read("parquet", path)) == ROWS


@pytest.mark.parametrize("piece", [200, 10**6])
def test_a_corrupt_row_group_fails_alone(tmp_path, small_pieces, piece):
    small_pieces(piece)
    data = bytearray(parquet_bytes(ROWS, write_page_checksum=True, compression="none"))
    column = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0)
    data[column.data_page_offset - 2] ^= 1
    path = written(tmp_path / "a", data)
    results = restored_everywhere(lambda: read("parquet", path))
    assert results[:7] + results[8:] == ROWS[:7] + ROWS[14:]
    assert f"{path}, row group 1, row 0: " in results[7][1]


def test_a_cut_off_file_fails_alone(tmp_path, small_pieces):
    written(tmp_path / "a", parquet_bytes(ROWS)[:-20])
    written(tmp_path / "b", parquet_bytes(ROWS))
    good, (message,) = good_and_bad(read("parquet", tmp_path / "*"))
    assert good == ROWS and f"{tmp_path / 'a'}, footer: " in message and "cut off" in message


def test_a_value_that_python_cannot_hold_fails_alone(tmp_path):
    pq.write_table(pa.table({"day": pa.array([0, 2**30, 1], pa.date32())}), tmp_path / "a")
    good, (message,) = good_and_bad(read("parquet", tmp_path / "a"))
    assert [row["day"].day for row in good] == [1, 2] and "row group 0, row 1: " in message


def test_batches_come_straight_from_the_columns(tmp_path, small_pieces):
    columns = {
        "x": pa.array(range(8), pa.float32()),
        "gap": [0, None, *range(2, 8)],
        "text": list("abcdefgh"),
    }
    pq.write_table(pa.table(columns), tmp_path / "a", row_group_size=5)
    batches = restored_everywhere(lambda: read("parquet", tmp_path / "a", batch_size=2))
    assert [batch["x"] for batch in batches] == [[0, 1], [2, 3], [4], [5, 6], [7]]
    assert batches[0] == {"x": [0, 1], "gap": [0, None], "text": ["a", "b"]}


def test_a_batch_holds_numbers_as_writable_arrays_unless_it_has_a_null(tmp_path):
    columns = {"x": pa.array(range(4), pa.float32()), "gap": [0, None, 2, 3]}
    pq.write_table(pa.table(columns), tmp_path / "a")
    first, second = read("parquet", tmp_path / "a", batch_size=2)
    assert first["x"].dtype == "float32" and first["x"].flags.writeable
    assert first["gap"] == [0, None] and second["gap"].dtype == "int64"
