import collections
import copy
import pickle
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from feedline.pipeline.chunk import Failure
from feedline.pipeline.rows import Rows, as_list
from feedline.transport import codec
from feedline.transport.arena import ARENA_BYTES, Arena
from feedline.transport.exceptions import StandInError

Pair = collections.namedtuple("Pair", "a b")


def round_trip(elements):
    envelope, buffers = codec.encode(elements)
    return as_list(codec.decode(envelope, [buffer.contiguous().copy() for buffer in buffers])[:])


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("count", [1, 5, 3000])
@pytest.mark.parametrize(
    "array",
    [
        np.array(3.5),
        np.zeros((0, 3)),
        np.zeros((3, 0), "U0"),
        np.arange(12).reshape(3, 4).T[::2],
        np.arange(4).astype(">i2"),
        np.ones(3, ml_dtypes.bfloat16),
        np.array(["a", "long"]),
        np.array([None, "x"]),
        np.array([(1, 2.5)], "i2,f4"),
        np.array(["2020-01-01"], "M8[D]"),
        read_only(np.arange(5)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_survive_alone_and_in_columns(array, count):
    found = round_trip([{"x": (array, 1)}] * count)
    assert len(found) == count
    for each in (found[0]["x"][0], found[-1]["x"][0]):
        assert (type(each), each.dtype, each.shape) == (np.ndarray, array.dtype, array.shape)
        assert each.tolist() == array.tolist() and each.flags.writeable


def test_large_arrays_travel_beside_the_envelope_and_never_share_memory():
    array = read_only(np.arange(10**5).reshape(100, -1).T)
    envelope, buffers = codec.encode([array, array])
    assert len(envelope) < 1000 and len(buffers) == 2
    first, second = round_trip([array, array])
    first += 1
    assert np.array_equal(second, array)


@pytest.mark.parametrize("ragged", [0, 1])
def test_keeping_a_few_rows_does_not_keep_every_column(ragged):
    rows = [np.full(n % 3 * ragged + 500, n) for n in range(1000)]
    tracemalloc.start()
    kept = [round_trip(rows)[n] for n in range(100)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert all(np.array_equal(a, b) for a, b in zip(kept, rows))
    assert held < 70 << 20  # Of 400 MB.


def test_unlike_elements_keep_their_types_and_order_of_keys():
    for elements in (
        [{"a": 1, "b": 2}, {"b": 2, "a": 1}] * 3,
        [Pair(1, 2), (1, 2), [1, 2], None, {}, ()],
        ["", "a\0b", "é", "\ud800"] * 2,
        ["", "日本", "\ud800", "x"],
        [["a", "b"], [], ["c", 1], ["d"]],
        [b"", b"x" * 70_000, b"y", b"z" * 9],
        [{"a": 1, "b": 2}, {"a": 1}, {"b": 2}, {"a": 1, "b": 2, "c": 3}],
        [np.float32(1), np.float32(2)] * 3,
        [np.zeros(2, "i4"), np.zeros(2, "f4")] * 3,
        [{1: "int"}, {True: "bool"}] * 3,
    ):
        assert repr(round_trip(copy.deepcopy(elements))) == repr(elements)


def test_a_view_of_a_tensor_does_not_send_its_storage():
    torch = pytest.importorskip("torch")
    views = [
        torch.ones(10**6, dtype=torch.bfloat16)[:8:2],
        torch.tensor(2.0),
        torch.empty(0, 3),
        torch.tensor([1j]).conj(),
    ]
    envelope, buffers = codec.encode(views)
    assert len(envelope) + sum(buffer.nbytes for buffer in buffers) < 2000
    for tensors in (views, [torch.full((2,), n) for n in range(9)]):
        assert all(
            a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(round_trip(tensors), tensors)
        )


class FormattingError(Exception):
    def __init__(self, number):
        super().__init__(f"bad record {number}")


def test_exceptions_keep_their_type_and_message():
    errors = [FormattingError(3), FileNotFoundError(2, "No such file", "a.jpg"), KeyError("k")]
    found = [failure.error for failure in round_trip(list(map(Failure, errors)))]
    assert [(type(e), str(e)) for e in found] == [(type(e), str(e)) for e in errors]


def test_an_exception_whose_class_is_not_here_gets_a_stand_in(monkeypatch):
    envelope, _ = codec.encode([Failure(FormattingError(3))])
    monkeypatch.delitem(globals(), "FormattingError")
    (failure,) = pickle.loads(envelope)
    assert type(failure.error) is StandInError and "FormattingError: bad record 3" in str(
        failure.error
    )


@pytest.mark.skipif(sys.platform != "linux", reason="no memfd")
def test_an_arena_reuses_its_lowest_pages_and_refuses_what_does_not_fit():
    arena = Arena()
    first, second, third = arena.allocate([5000, 1, 10**6])
    assert first < second < third
    assert arena.allocate([1, ARENA_BYTES]) is None
    arena.free([first, second, second])
    assert arena.allocate([third]) == [0]
    arena.free([0, third])
    assert arena.allocate([ARENA_BYTES]) == [0]


@pytest.mark.parametrize(
    "odd", [None, "\ud800\0", np.float64(2), Pair(1, 2), bytearray(2)], ids=ascii
)
def test_many_small_elements_keep_their_types_in_any_slice(odd):
    elements = [{"i": i, "text": str(i)} for i in range(1000)] + [odd]
    envelope, buffers = codec.encode(elements)
    decoded = codec.decode(envelope, [buffer.contiguous() for buffer in buffers])
    for start, stop in (0, 1), (100, 700), (256, 384), (5, 5), (990, 1001):
        assert decoded[start:stop] == elements[start:stop]
    assert len(decoded) == 1001 and type(decoded[1000:][0]) is type(odd)


def test_rows_travel_by_column():
    rows = Rows(("n", "text"), [np.arange(500, dtype=np.uint16), list(map(str, range(500)))])
    found = round_trip(rows[::2])
    assert found == [{"n": i, "text": str(i)} for i in range(0, 500, 2)]
    assert type(found[0]["n"]) is int
