import itertools
import sys

import numpy as np
import pytest
from harness import outcomes
from strategies import fails_on_multiples

from feedline import Dataset as D


def as_list(_, window):
    return [list(window)]


def parity(x):
    return x % 2


@pytest.mark.parametrize("sizes", [{}, {"window_size": 2, "window_size_func": len}])
def test_exactly_one_of_size_and_size_function(sizes):
    with pytest.raises(ValueError, match="exactly one"):
        D.range(3).group_by_window(parity, as_list, **sizes)


def test_the_size_is_found_once_for_each_key():
    asked = []
    ds = D.range(10).group_by_window(
        parity, as_list, window_size_func=lambda k: asked.append(k) or k + 2
    )
    assert list(ds) == [[0, 2], [1, 3, 5], [4, 6], [8], [7, 9]]
    assert asked == [0, 1]


def test_a_size_below_one_is_named_where_it_happens():
    with pytest.raises(ValueError, match="window_size must be at least 1, not 0"):
        D.range(3).group_by_window(parity, as_list, 0)
    ds = D.range(3).group_by_window(parity, as_list, window_size_func=lambda key: 1 - key)
    assert outcomes(ds) == [
        [0],
        ("failed", "The window size for key 1 must be at least 1, not 0."),
        [2],
    ]


def test_keys_are_ints_or_strings_and_leftovers_come_in_their_order():
    keys = ["b", np.int64(3), 1.5, "a", np.array(-1), np.str_("a")]
    ds = D.range(6).group_by_window(keys.__getitem__, lambda key, w: [(key, len(w))], 9)
    assert outcomes(ds) == [
        ("failed", "A key must be an int or a string, not 1.5."),
        *([-1, 1], [3, 1], ["a", 2], ["b", 1]),
    ]


def test_windows_come_as_they_fill_on_endless_input():
    ds = D.from_generator(itertools.count).group_by_window(parity, as_list, 2)
    assert outcomes(ds, 3) == [[0, 2], [1, 3], [4, 6]]


def test_a_reducer_may_read_its_window_twice_or_return_nothing():
    ds = D.range(4)
    assert list(ds.group_by_window(parity, lambda _, w: [sum(w), max(w)], 2)) == [2, 2, 4, 3]
    assert list(ds.group_by_window(parity, lambda key, w: w if key else [], 2)) == [1, 3]


def test_a_reducer_that_returns_no_iterable_is_named():
    iterator = iter(D.range(2).group_by_window(parity, lambda key, w: w if key else 7, 1))
    with pytest.raises(TypeError, match=r"group_by_window needs a Dataset or an iterable.* not 7"):
        next(iterator)
    assert list(iterator) == [1]


def test_a_failing_key_function_or_reducer_loses_nothing_else():
    ds = D.range(1, 8).group_by_window(lambda x: fails_on_multiples(3)(x) % 2, as_list, 2)
    assert list(ds.ignore_errors()) == [[2, 4], [1, 5], [7]]
    ds = D.range(8).group_by_window(parity, lambda _, w: [1 // next(iter(w)), *w][1:], 2)
    assert list(ds.ignore_errors()) == [1, 3, 4, 6, 5, 7]


def test_past_max_buffered_the_oldest_window_is_flushed():
    ds = D.from_sequence("abacd").group_by_window(str, as_list, 5, max_buffered=3)
    assert list(ds) == [["a", "a"], ["b"], ["c"], ["d"]]


@pytest.mark.parametrize(
    ("keys", "size"), [(10**6, {"window_size": 1}), (50_000, {"window_size_func": lambda _: 1})]
)
def test_flushed_keys_leave_nothing_behind(keys, size):
    iterator = iter(D.range(10**7).group_by_window(int, lambda key, _: [key], **size))
    next(itertools.islice(iterator, 20_000, None))
    before = sys.getallocatedblocks()
    assert next(itertools.islice(iterator, keys, None)) > keys
    assert sys.getallocatedblocks() - before < 70_000


def test_a_buckets_leftovers_fill_a_step_of_their_own_unless_there_are_too_few():
    ds = D.from_sequence([[1]] * 2 + [[1] * 5] * 7).bucket_by_sequence_length(len, [4], [8, 8], 3)
    assert [batch.shape for batch in ds] == [(3, 5), (2, 5), (2, 5), (2, 1)]


def test_buckets_pad_to_their_boundary_and_come_a_step_at_a_time():
    lengths = [1, 5, 2, 6, 3, 7, 1, 4]
    ds = D.from_sequence([[1] * n for n in lengths])
    batches = ds.bucket_by_sequence_length(
        len, [4, 8], [2, 2, 2], batches_per_step=2, pad_to_boundary=True
    )
    assert [batch.shape for batch in batches] == [(2, 3), (2, 3), (2, 7), (2, 7)]
    with pytest.raises(ValueError, match="below the last boundary, 4"):
        list(ds.bucket_by_sequence_length(len, [4], [2, 2], pad_to_boundary=True))
    with pytest.raises(ValueError, match="make 2 buckets"):
        ds.bucket_by_sequence_length(len, [4], [2])
