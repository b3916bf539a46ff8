"""The three ops whose meaning is tf.data's, against tf.data. Runs where TensorFlow is installed."""

import pytest
from harness import plain
from hypothesis import given
from hypothesis import strategies as st

from feedline import Dataset as D

tf = pytest.importorskip("tensorflow")

values = st.lists(st.integers(0, 50), max_size=30)


def theirs(items):
    return tf.data.Dataset.from_tensor_slices(tf.constant(items, tf.int64))


def read(dataset):
    return plain(list(dataset.as_numpy_iterator()))


@given(st.lists(values, min_size=2, max_size=4), values, st.booleans(), st.booleans())
def test_choose_from_datasets(inputs, choices, stop, streams):
    choices = [choice % len(inputs) for choice in choices]
    ours = [
        D.from_sequence(x).filter(lambda _: True) if streams else D.from_sequence(x) for x in inputs
    ]
    expected = tf.data.Dataset.choose_from_datasets(
        list(map(theirs, inputs)), theirs(choices), stop
    )
    assert list(D.choose_from_datasets(ours, D.from_sequence(choices), stop)) == read(expected)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 3)), min_size=2, max_size=4))
def test_sample_from_datasets(shapes):
    """The draws differ, so this compares what is taken from each input, in what order."""
    inputs = [list(range(100 * i, 100 * i + size)) for i, (size, _) in enumerate(shapes)]
    weights = [float(weight) for _, weight in shapes[1:]] + [1.0]
    expected = read(tf.data.Dataset.sample_from_datasets(list(map(theirs, inputs)), weights))
    found = list(D.sample_from_datasets(list(map(D.from_sequence, inputs)), weights))
    assert sorted(found, key=lambda x: x // 100) == sorted(expected, key=lambda x: x // 100)


def test_sample_from_datasets_draws_as_often():
    weights = [0.6, 0.3, 0.1]
    expected = tf.data.Dataset.sample_from_datasets(
        [theirs([i]).repeat() for i in range(3)], weights, 0
    )
    (draws,) = read(expected.batch(20_000).take(1))
    found = list(
        D.sample_from_datasets([D.range(i, i + 1).repeat() for i in range(3)], weights).take(20_000)
    )
    assert [found.count(i) for i in range(3)] == pytest.approx(
        [draws.count(i) for i in range(3)], abs=300
    )


@given(values, st.integers(2, 5))
def test_ignore_errors(items, n):
    items = [1, *items]  # Unlike tf.data, Feedline raises if the whole of a pass fails.
    expected = theirs(items).map(lambda x: x * 60 // (x % n)).ignore_errors()
    found = D.from_sequence(items).map(lambda x: x * 60 // (x % n)).ignore_errors(log_warning=False)
    assert list(found) == read(expected)


@given(values, st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_group_by_window(items, keys, size, by_key):
    def grouped(dataset):
        sizes = {"window_size_func": lambda key: key + size} if by_key else {"window_size": size}
        return dataset.group_by_window(lambda x: x % keys, lambda _, w: w.batch(3), **sizes)

    assert plain(list(grouped(D.from_sequence(items)))) == read(grouped(theirs(items)))
