"""Rows that stay in columns must be what they would have been as dicts."""

import math
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl

COUNT = 6000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, n = tmp_path_factory.mktemp("columns"), np.arange(COUNT)
    table = {
        "int8": n.astype(np.int8),
        "huge": np.where(n < 5000, n.astype(np.uint64), np.uint64(2**63 + 1)),
        "float32": (n / 3).astype(np.float32),
        "flag": n % 2 == 0,
        "gaps": [None if i == 3000 else i for i in range(COUNT)],
        "text": list(map(str, n)),
        "list": [[i, i] for i in range(COUNT)],
    }
    pq.write_table(pa.table(table), folder / "a.parquet", row_group_size=1500)
    (folder / "a.csv").write_text("a,b\n" + "".join(f"{i},{'x' * 20}\n" for i in n))
    return folder


def described(value):
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else (type(value), value)


@pytest.mark.parametrize("form", ["parquet", "csv"])
@pytest.mark.parametrize(
    "ops",
    [lambda ds: ds, lambda ds: ds.batch(70), lambda ds: ds.shuffle(500, seed=1).batch(64)],
    ids=["rows", "batches", "shuffled"],
)
def test_columns_give_what_dicts_give(folder, address, form, ops):
    source = getattr(fl.Dataset, f"from_{form}")(folder / f"a.{form}")
    columns, dicts = ops(source), ops(source.map(dict))
    assert list(map(described, columns)) == list(map(described, dicts))
    with columns.distribute(address, lanes=3) as served:
        expected = list(map(described, dicts.distribute("inline", lanes=3)))
        assert list(map(described, served)) == expected


def test_a_predicate_may_change_its_row(folder):
    rows = fl.Dataset.from_csv(folder / "a.csv").filter(lambda row: row.setdefault("seen", 1))
    assert all("seen" in row for row in rows)


def test_json_that_only_python_accepts_is_read(tmp_path):
    (tmp_path / "a.jsonl").write_text('NaN\n1e400\n"\\ud800"\n123456789012345678901234567890\n')
    nan, *rest = fl.Dataset.from_jsonl(tmp_path / "a.jsonl")
    assert math.isnan(nan) and rest == [math.inf, "\ud800", 123456789012345678901234567890]


def test_a_script_may_end_inside_a_parquet_file(folder):
    script = "import sys, feedline; it = iter(feedline.Dataset.from_parquet(sys.argv[1])); next(it)"
    command = [sys.executable, "-P", "-c", script, folder / "a.parquet"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
