"""What holds for every format."""

import random
import subprocess
import sys

import pytest
from harness import outcomes, ranks
from readers.files import (
    COMPRESS,
    FORMATS,
    WRITE,
    good_and_bad,
    pieces_in,
    read,
    records_of,
    restored_everywhere,
    unordered,
    written,
)

import feedline as fl
from feedline.pipeline import pacing
from feedline.pipeline.planner import plan_of
from feedline.pipeline.readers.raw import Raw

every_format = pytest.mark.parametrize("form", FORMATS)


def two_files(folder, form, count, suffix=""):
    records = records_of(form, count)
    for name, part in ("a", records[:5]), ("b", records[5:]):
        written(folder / f"{name}.{form}{suffix}", COMPRESS[suffix.lower()](WRITE[form](part)))
    return records


@every_format
@pytest.mark.parametrize("suffix", ["", ".GZ", ".zst"])
def test_reads_back_exactly_with_a_restore_at_any_record(tmp_path, small_pieces, form, suffix):
    records = two_files(tmp_path, form, 40, suffix)
    assert restored_everywhere(lambda: read(form, tmp_path / "*")) == records


@every_format
def test_one_file_is_cut_and_any_number_of_lanes_reads_each_record_once(
    tmp_path, small_pieces, form
):
    records = records_of(form, 100)
    dataset = read(form, written(tmp_path / "one", WRITE[form](records)), shuffle=True)
    assert plan_of(dataset._op).lanes > 4
    for lanes in 1, 2, 3, 7, 64:
        assert unordered(dataset.distribute("inline", lanes=lanes)) == unordered(records)


@every_format
def test_a_cluster_reads_and_resumes_with_other_ranks(tmp_path, small_pieces, address, job, form):
    records = two_files(tmp_path, form, 90)
    with read(form, tmp_path / "*", shuffle=True).distribute(address) as loader:
        seen = outcomes(loader, 31)
        state = loader.state_dict()
    dataset = read(form, tmp_path / "*", shuffle=True)
    for loader in ranks(dataset, address, 2, job_name=job, last_step="uneven"):
        with loader:
            loader.load_state_dict(state)
            seen += loader
    assert unordered(seen) == unordered(records)


@every_format
def test_empty_files_hold_no_records(tmp_path, form):
    for suffix, compress in COMPRESS.items():
        written(tmp_path / f"empty{suffix}", b"")
        written(tmp_path / f"nothing{suffix}", compress(b""))
    assert list(read(form, tmp_path / "*")) == []
    assert list(read(form, tmp_path / "empty").distribute("inline")) == []


@every_format
@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_several_members_or_frames_read_as_one(tmp_path, form, suffix):
    records = records_of(form, 20)
    data, compress = WRITE[form](records), COMPRESS[suffix]
    joined = b"".join(map(compress, [data[:33], b"", data[33:100], data[100:]]))
    assert list(read(form, written(tmp_path / f"a{suffix}", joined + bytes(7)))) == records


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "parquet"])
@pytest.mark.parametrize("suffix", [".gz", ".zst"])
@pytest.mark.parametrize("damage", ["cut off", "corrupt"])
def test_damaged_compression_keeps_what_came_before(tmp_path, small_pieces, form, suffix, damage):
    records = records_of(form, 20)
    data, compress = WRITE[form](records), COMPRESS[suffix]
    middle = len(data) // 2
    rest = compress(data[middle:])[:12] if damage == "cut off" else b"not compressed data"
    path = written(tmp_path / f"a{suffix}", compress(data[:middle]) + rest)
    *good, (_, message) = restored_everywhere(lambda: read(form, path))
    good = [each for each in good if not isinstance(each, tuple)]
    assert len(good) >= 8 and good == records[: len(good)]
    assert str(path) in message and damage in message


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "parquet"])
def test_compression_that_the_name_hides_is_named_once(tmp_path, small_pieces, form):
    records = records_of(form, 200)
    path = written(tmp_path / "part-0", COMPRESS[".gz"](WRITE[form](records)))
    good, (message,) = good_and_bad(read(form, path))
    assert not good and 'compression="gzip"' in message
    assert list(read(form, path, compression="gzip")) == records


@every_format
def test_a_restore_seeks(tmp_path, monkeypatch, small_pieces, form):
    small_pieces(piece=1 << 30, block=4096)
    monkeypatch.setattr(pacing, "MAX_CHUNK", 4)  # A restore replays the last chunk.
    count, rng = 300, random.Random(0)
    texts = [rng.randbytes(2000).hex() for _ in range(count)]
    make = {
        "text": str,
        "tar": lambda text: {"__key__": text[:9], "txt": text.encode()},
        "tfrecord": str.encode,
    }.get(form, lambda text: {"text": text})
    data = WRITE[form](list(map(make, texts)))
    path = written(tmp_path / "a", data)
    dataset, resumed = read(form, path), read(form, path)
    iterator = iter(dataset)
    outcomes(iterator, count - 2)
    resumed.load_state_dict(dataset.state_dict())
    sizes, readinto = [], Raw.readinto
    monkeypatch.setattr(Raw, "readinto", lambda *a: sizes.append(readinto(*a)) or sizes[-1])
    assert len(list(resumed)) == 2
    assert 0 < sum(sizes) < len(data) / 2


def test_shuffle_permutes_the_pieces_in_each_epoch(tmp_path, small_pieces):
    records = records_of("text", 200)
    path = written(tmp_path / "a", WRITE["text"](records))
    dataset = read("text", path, shuffle=True)
    first, second = list(dataset), list(dataset)
    assert records != first != second and sorted(first) == sorted(second) == sorted(records)
    assert list(read("text", path, shuffle=True)) == first


def test_pieces_are_even_whatever_the_files(tmp_path):
    for name, size in ("a", 40_000), ("b", 1_000_000), ("c", 150_000):
        written(tmp_path / name, b"x\n" * (size // 2))
    pieces = read("text", tmp_path / "*")._op.input.pieces
    sizes = [(end or file.size) - start for file, start, end in pieces]
    assert sum(sizes) == 1_190_000 and max(sizes) < 1.3 * min(sizes)


def test_a_few_large_files_keep_their_lanes_under_a_large_batch(tmp_path):
    for name in "abcd":
        with (tmp_path / f"{name}.gz").open("wb") as file:
            file.truncate(10**8)
    dataset = read("jsonl", tmp_path / "*")
    assert pieces_in(dataset) == plan_of(dataset.batch(4096)._op).lanes == 4


def test_a_mix_of_formats_keeps_its_weights_in_lanes(tmp_path, small_pieces):
    text = read("text", written(tmp_path / "a", WRITE["text"](records_of("text", 300))))
    table = read("parquet", written(tmp_path / "b", WRITE["parquet"](records_of("parquet", 7))))
    mix = fl.Dataset.sample_from_datasets([text.repeat(), table.repeat()], [1, 3])
    drawn = outcomes(mix.distribute("inline", lanes=7), 400)
    assert 70 < sum(isinstance(each, str) for each in drawn) < 130


def test_a_state_pins_files_sizes_and_options(tmp_path):
    path = written(tmp_path / "a.csv", b"a;b\n1;2\n")
    state = read("csv", path).state_dict()
    others = [read("csv", path, delimiter=","), read("text", path), read("csv", path, shuffle=True)]
    others.append(read("csv", written(tmp_path / "b.csv", path.read_bytes())))
    others.append(read("csv", written(path, b"a;b\n1;22\n")))
    for other in others:
        with pytest.raises(fl.StateError, match="another pipeline"):
            other.load_state_dict(state)


def test_an_error_downstream_names_the_file(tmp_path):
    path = written(tmp_path / "a", b"1\nx\n")
    with pytest.raises(ValueError) as raised:
        list(read("text", path).map(int))
    assert raised.value.__notes__ == [f"Raised in map(int), on item 1 from file {path}."]


def test_readers_can_be_interleaved(tmp_path):
    written(tmp_path / "a", b"1\n2\n")
    written(tmp_path / "b", b"3\n4\n")
    dataset = fl.Dataset.list_files(tmp_path / "*").interleave(fl.Dataset.from_text, 2)
    assert list(dataset) == ["1", "3", "2", "4"]


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("text", {"compression": "gz"}, "compression must be one of"),
        ("text", {"encoding": "klingon"}, "unknown encoding"),
        ("tar", {"max_record_bytes": 0}, "max_record_bytes must be at least 1"),
        ("csv", {"delimiter": "::"}, "delimiter must be one"),
        ("csv", {"column_names": ["a", "a"]}, "column_names holds a name twice"),
        ("parquet", {"columns": "id"}, "columns must be a list"),
        ("jsonl", {"storage_options": "key"}, "storage_options must be a dict"),
    ],
)
def test_bad_options_are_refused_at_once(form, options, message):
    with pytest.raises((TypeError, ValueError, LookupError), match=message):
        read(form, __file__, **options)


@pytest.mark.parametrize(
    ("form", "name", "module", "package"),
    [
        ("parquet", "a", "pyarrow.parquet", "pyarrow"),
        ("text", "a.zst", "zstandard", "zstandard"),
        ("tfrecord", "a", "google_crc32c", "google-crc32c"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, form, name, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"package {package}.*pip install"):
        read(form, written(tmp_path / name, b"x"))


def test_local_text_imports_no_optional_package():
    script = (
        f"import sys, feedline as fl; list(fl.Dataset.from_text({__file__!r}));"
        "print({'pyarrow', 'fsspec', 'zstandard', 'google_crc32c'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
