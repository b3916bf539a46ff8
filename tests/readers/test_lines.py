"""Text and JSON Lines, and what CSV shares with them."""

import gzip
import json
import random
import tracemalloc

import pytest
from readers.files import COMPRESS, good_and_bad, pieces_in, read, restored_everywhere, written

from feedline.pipeline.readers import lines

CLEAN = {
    "text": ("one\nZoë\n3\n", ["one", "Zoë", "3"]),
    "jsonl": ('{"a": "Zoë"}\n[2]\n3\n', [{"a": "Zoë"}, [2], 3]),
    "csv": ('a,b\n1,Zoë\n"2",\n', [{"a": "1", "b": "Zoë"}, {"a": "2", "b": ""}]),
}
UNTIDY = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\r\n  \n"),
    "no final newline": lambda text: text[:-1],
}


@pytest.mark.parametrize("form", CLEAN)
@pytest.mark.parametrize("change", UNTIDY)
def test_untidy_files_read_as_the_clean_one(tmp_path, small_pieces, form, change):
    text, records = CLEAN[form]
    path = written(tmp_path / "a", UNTIDY[change](text).encode())
    for size in 1, 2, 3, 1000:
        small_pieces(piece=size, block=size)
        assert list(read(form, path)) == records


@pytest.mark.parametrize("form", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_asked_for_and_then_read(tmp_path, small_pieces, form, encoding):
    small_pieces(piece=4, block=3)
    text, records = CLEAN[form]
    path = written(tmp_path / "a", text.encode(encoding))
    (message,) = good_and_bad(read(form, path))[1]
    assert f'encoding="{encoding}"' in message
    assert restored_everywhere(lambda: read(form, path, encoding=encoding)) == records


@pytest.mark.parametrize("seed", range(30))
def test_any_cut_gives_the_same_lines_and_true_line_numbers(tmp_path, small_pieces, seed):
    rng = random.Random(seed)
    small_pieces(piece=rng.randrange(1, 40), block=rng.randrange(1, 30))
    parts = [b"\n", b"\r\n", b"\r", b"ab", "é".encode(), b"\xc0", b"long" * 3]
    data = b"".join(rng.choices(parts, k=80))
    path = written(tmp_path / "a", data)
    dataset = read("text", path, keep_blank_lines=True, max_record_bytes=14)
    assert pieces_in(dataset) > 1
    good, bad = good_and_bad(dataset)
    numbered = dict(enumerate(data.splitlines(), 1))
    failing = [number for number, line in numbered.items() if len(line) > 14 or b"\xc0" in line]
    assert good == [line.decode() for number, line in numbered.items() if number not in failing]
    assert [message.split(":")[0] for message in bad] == [f"{path}, line {n}" for n in failing]
    if seed < 4:
        restored_everywhere(lambda: read("text", path, keep_blank_lines=True, max_record_bytes=14))


def test_very_deep_in_a_file_lines_count_from_an_offset(tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(lines, "MAX_COUNTED_BYTES", 100)
    path = written(tmp_path / "a", b"1\n" * 198 + b"x\n1\n")
    assert "line 100 counting from byte 199" in good_and_bad(read("jsonl", path))[1][0]


@pytest.mark.parametrize(
    "bad",
    [['{"a": 1'], ["1, 2"], ["[1", "2]"], ["[1", "2]", "3, 4, 5"], ['"a', 'b"'], ["[" * 10**5]],
)
def test_a_json_line_that_is_not_one_value_fails_alone(tmp_path, bad):
    path = written(tmp_path / "a", "\n".join(["1", *bad, "2"]).encode())
    good, messages = good_and_bad(read("jsonl", path))
    assert good == [1, 2]
    assert [m.split(":")[0] for m in messages] == [f"{path}, line {2 + i}" for i in range(len(bad))]
    assert list(read("jsonl", path).ignore_errors(log_warning=False)) == [1, 2]


def test_json_values_are_those_of_the_standard_library(tmp_path):
    texts = ["null", "1e400", str(2**70), '"\\ud83d\\ude00"', ' {"a": {"b": []}} ', "0.1"]
    path = written(tmp_path / "a", "\n".join(texts).encode())
    assert list(read("jsonl", path)) == list(map(json.loads, texts))


@pytest.mark.parametrize("form", CLEAN)
@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_line_past_the_limit_is_not_held(tmp_path, form, suffix):
    size = 48 << 20 if suffix == ".gz" else 80 << 20 if suffix else 8 << 20
    data = b"1\n2\n" + b"7" * size + b"\n3\n"
    data = gzip.compress(data, 1) if suffix == ".gz" else COMPRESS[suffix](data)
    dataset = read(form, written(tmp_path / f"a{suffix}", data), max_record_bytes=100_000)
    tracemalloc.start()
    try:
        good, (message,) = good_and_bad(dataset)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(good) == 3 - (form == "csv")
    assert "line 3: the record is over the limit of 100,000 bytes" in message
    assert peak < size * 0.6


@pytest.mark.parametrize("ends", [["\n"], ["\r\n"], ["\r"], ["\n", "\r", "\r\n"]])
@pytest.mark.parametrize("inside", ["", "\x0c\u2028"])
def test_long_and_short_lines_end_only_at_lf_and_cr(tmp_path, ends, inside):
    rng = random.Random(0)
    records = [f"{i}{inside}" + "x" * rng.choice([1, 3000, 40_000]) for i in range(200)]
    data = "".join(record + rng.choice(ends) for record in records).encode()
    assert list(read("text", written(tmp_path / "a", data))) == records
