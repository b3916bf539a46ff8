import io
import tarfile
import tracemalloc

import pytest
import webdataset.tariterators
from readers.files import good_and_bad, read, restored_everywhere, tar_bytes, written

SAMPLES = [{"__key__": f"s{i}", "cls": b"%d" % i, "jpg": b"x" * 600} for i in range(6)]
SAMPLE_BYTES = 5 * 512
WHOLE = tar_bytes(SAMPLES, format="USTAR")


def archive(*members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if content in (tarfile.DIRTYPE, tarfile.LNKTYPE):
                info.type, content = content, b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize("dialect", ["USTAR", "GNU", "PAX"])
@pytest.mark.parametrize("folder", ["é", "é" * 60, "x" * 94])
def test_samples_are_those_that_webdataset_reads(tmp_path, small_pieces, dialect, folder):
    samples = [{"__key__": f"{folder}/{i}", "JPG": WHOLE, "a.b": b""} for i in range(4)]
    data = tar_bytes(samples, format=dialect, mtime=0.5)
    files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])
    theirs = list(webdataset.tariterators.group_by_keys(files))
    assert len(theirs) == 4
    for sample in theirs:
        del sample["__url__"]
    path = written(tmp_path / "a", data)
    assert restored_everywhere(lambda: read("tar", path)) == theirs


def test_folders_and_hidden_files_are_passed_and_archives_may_be_joined(tmp_path, small_pieces):
    members = [
        ("v1.0", tarfile.DIRTYPE),
        ("README", b"x"),
        ("v1.0/._a.jpg", b"x"),
        ("v1.0/a.jpg", b"j"),
    ]
    path = written(tmp_path / "a", archive(*members) + WHOLE)
    assert list(read("tar", path)) == [{"__key__": "v1.0/a", "jpg": b"j"}, *SAMPLES]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("b.jpg", b"x"), ("b.JPG", b"y")], "member b.jpg: an earlier member has this name"),
        ([("b.cls", b"x"), ("b.jpg", tarfile.LNKTYPE)], "member b.jpg: it is no plain file"),
        (
            [("b.cls", bytes(60)), ("b.jpg", bytes(60))],
            "member b.jpg: the record is over the limit",
        ),
        ([("b.jpg", bytes(8 << 20))], "member b.jpg: the record is over the limit"),
    ],
)
def test_a_bad_sample_fails_alone(tmp_path, members, message):
    path = written(tmp_path / "a", archive(("a.jpg", b"x"), *members, ("c.jpg", b"x")))
    tracemalloc.start()
    try:
        good, (text,) = good_and_bad(read("tar", path, max_record_bytes=100))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert [sample["__key__"] for sample in good] == ["a", "c"] and message in text


@pytest.mark.parametrize("piece", [200, 10**6])
@pytest.mark.parametrize("member", [0, 1024])
def test_a_corrupt_header_costs_only_its_sample(tmp_path, small_pieces, member, piece):
    small_pieces(piece)
    data, offset = bytearray(WHOLE), 3 * SAMPLE_BYTES + member
    data[offset + 1] ^= 0xFF
    path = written(tmp_path / "a", data)
    results = restored_everywhere(lambda: read("tar", path))
    assert results[:3] + results[4:] == SAMPLES[:3] + SAMPLES[4:]
    assert f"{path}, byte {offset}: a header is corrupt" in results[3][1]


@pytest.mark.parametrize("piece", [200, 10**6])
@pytest.mark.parametrize("kept", [0, 100, 512, 600, 1024, 1100, 1536, 2000])
def test_a_cut_off_file_gives_no_partial_sample(tmp_path, small_pieces, kept, piece):
    small_pieces(piece)
    path = written(tmp_path / "a", WHOLE[: 3 * SAMPLE_BYTES + kept])
    good, (message,) = good_and_bad(read("tar", path))
    assert good == SAMPLES[:3] and f"{path}, byte " in message and "cut off" in message
