import csv
import io
import random

import pyarrow as pa
import pyarrow.csv
import pytest
from readers.files import (
    csv_bytes,
    good_and_bad,
    pieces_in,
    read,
    records_of,
    restored_everywhere,
    written,
)

from feedline import Dataset
from feedline.pipeline.readers import delimited


@pytest.fixture
def parse(tmp_path):
    return lambda text, **options: good_and_bad(
        read("csv", written(tmp_path / "a.CSV", text.encode()), **options)
    )


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quoted_newlines_are_right_for_any_cut(tmp_path, small_pieces, delimiter, quoting):
    rows = records_of("csv", 40)
    path = written(tmp_path / "a", csv_bytes(rows, delimiter=delimiter, quoting=quoting))
    for piece, block in (1, 50), (13, 1), (97, 16):
        small_pieces(piece, block)
        dataset = read("csv", path)
        assert pieces_in(dataset) > 4 and list(dataset) == rows


def test_a_file_from_pyarrow_reads_back(tmp_path):
    rows = records_of("csv", 50)
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "a.csv")
    assert list(read("csv", tmp_path / "a.csv")) == rows


@pytest.mark.parametrize("seed", range(40))
def test_a_mangled_file_reads_the_same_however_it_is_cut(tmp_path, small_pieces, seed):
    rng = random.Random(seed)
    data = bytearray(csv_bytes(records_of("csv", 30)))
    for _ in range(1 + seed % 3):
        data[rng.randrange(10, len(data))] = rng.choice(b'""",\n\xff')
    path = written(tmp_path / "a", data)
    small_pieces(10**6, 10**6)
    whole = good_and_bad(read("csv", path))
    small_pieces(rng.randrange(1, 60), rng.randrange(1, 60))
    assert good_and_bad(read("csv", path)) == whole
    if seed < 4:
        restored_everywhere(lambda: read("csv", path))


def test_nothing_is_cut_after_a_stray_quote(tmp_path, small_pieces):
    small_pieces(piece=5)
    text = "a,b\n" + "1,2\n" * 5 + '5" disk,1\n' + '"x\n3,4\ny",2\n' * 9
    dataset = read("csv", written(tmp_path / "a", text.encode()))
    assert 1 < pieces_in(dataset) < 7
    assert list(dataset) == list(csv.DictReader(io.StringIO(text)))


def test_a_file_too_large_to_scan_is_cut_only_on_a_promise(tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_SCANNED_BYTES", 100)
    small_pieces(piece=3)
    path = written(tmp_path / "a", b"title\nfirst,second\n" + b'1,"2"\n' * 30 + b'3,"x\ny"\n')
    assert pieces_in(read("csv", path, skip_lines=1)) == 1
    dataset = read("csv", path, skip_lines=1, quoted_newlines=False)
    good, bad = good_and_bad(dataset)
    assert pieces_in(dataset) > 30 and good == [{"first": "1", "second": "2"}] * 30
    assert "line 33: a quoted field does not end on its line" in bad[0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("x", "has 1 field, not the 2"),
        ("x,y,z", "has 3 fields, not the 2"),
        ('x,"open', "a quoted field is not closed"),
        ('"x"y,z', "quotechar=None"),
    ],
)
@pytest.mark.parametrize("after", ["3,4", '"3",4'])
def test_a_bad_record_fails_alone_and_names_its_line(parse, bad, message, after):
    good, (text,) = parse(f'a,b\n"1\n1",2\n{bad}\n{after}\n')
    assert good == [{"a": "1\n1", "b": "2"}, {"a": "3", "b": "4"}]
    assert "a.CSV, line 4: " in text and message in text


def test_an_unclosed_quote_is_given_up_at_the_limit(parse, small_pieces):
    good, (text,) = parse('a,b\n1,"open\n' + "2,3\n" * 200, max_record_bytes=100)
    assert len(good) == 200 and "line 2: the record is over the limit" in text


def test_fields_may_be_longer_than_the_csv_module_allows(parse):
    field = "long line\n" * 50_000
    assert parse(f'a,b\n1,"{field}"\n') == ([{"a": "1", "b": field}], [])
    assert parse(f"a,b\n1,{'x' * 10**6}\n") == ([{"a": "1", "b": "x" * 10**6}], [])


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("a;b,c\n1;2,3\n", "could be ',' or ';'. Pass delimiter", {"delimiter": ";"}),
        ("Report\na;b\n1;2\n", "Pass skip_lines", {"skip_lines": 1}),
        ("a,a\n1,2\n", "names 'a' more than once", {"skip_lines": 1, "column_names": ["a", "b"]}),
    ],
)
def test_what_is_ambiguous_is_asked_about(parse, text, message, options):
    good, (problem,) = parse(text)
    assert not good and "line 1: " in problem and message in problem
    (row,), bad = parse(text, **options)
    assert row["a"] == "1" and not bad


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("a;b, c\n1;2\n", {}, [{"a": "1", "b, c": "2"}]),
        ('"a,b"\t"c\nd"\n1\t2\n', {}, [{"a,b": "1", "c\nd": "2"}]),
        ('a\nx;y\n""\n \n', {}, [{"a": "x;y"}, {"a": ""}, {"a": " "}]),
        ("a\tb\n\t\n", {}, [{"a": "", "b": ""}]),
        ("a,b\n", {}, []),
        ("\t\n1\t2", {"column_names": ["a", "b"]}, [{"a": "", "b": ""}, {"a": "1", "b": "2"}]),
        ('a\tb\n"x" y\t"\n', {"quotechar": None}, [{"a": '"x" y', "b": '"'}]),
    ],
)
def test_dialects(parse, text, options, rows):
    assert parse(text, **options) == (rows, [])


@pytest.mark.parametrize("above", ["Report,\n", "Report,\n,\n", "sep=,\n"])
def test_a_padded_title_above_two_columns_is_not_taken_for_the_header(tmp_path, above):
    (file := tmp_path / "a.csv").write_text(f"{above}path,label\na,0\n")
    with pytest.raises(ValueError, match=r"line 1: .*skip_lines"):
        list(Dataset.from_csv(file))
    assert list(Dataset.from_csv(file, skip_lines=above.count("\n"))) == [
        {"path": "a", "label": "0"}
    ]
    file.write_text("path,\na,\n")
    assert list(Dataset.from_csv(file)) == [{"path": "a", "": ""}]
