"""Random pipelines. Each strategy gives a recipe, so that a test can build it again afresh."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from feedline import Dataset

small = st.integers(1, 5)


@dataclass
class Recipe:
    source: str

    def build(self):
        return eval(self.source, {"D": Dataset, "np": np, **FUNCTIONS})


def number(element):
    return int(sum(map(number, element))) if isinstance(element, list | tuple) else int(element)


def fails_on_multiples(n):
    def check(element):
        if number(element) % n == 0:
            raise ValueError(f"bad {number(element)}")
        return element

    return check


def count_up(element):
    yield from range(number(element) * 10, number(element) * 10 + number(element) % 4)


def records(element):
    """The integers in an element, however deeply it is grouped."""
    if isinstance(element, list | tuple):
        return [record for part in element for record in records(part)]
    return [element]


FUNCTIONS = {f.__name__: f for f in (number, fails_on_multiples, count_up, records)}


def _op(template, *arguments):
    return st.tuples(*arguments).map(lambda values: template.format(*values))


_SOURCES = st.one_of(
    _op("D.range({})", st.integers(0, 40)),
    _op("D.from_sequence(list(range(100, 100 + {})))", st.integers(1, 20)),
    _op("D.from_tensor_slices(np.arange({}))", st.integers(1, 20)),
)
_INDEXED_OPS = st.one_of(
    st.just(".map(lambda x: number(x) + 1)"),
    st.just(".random_map(lambda x, rng: number(x) + int(rng.integers(1000)))"),
    st.just(".enumerate()"),
    _op(".map(fails_on_multiples({}))", st.integers(5, 9)),
    _op(".shuffle({})", st.integers(1, 9)),
    _op(".with_seed({})", small),
    _op(".batch({}, {}, list)", small, st.booleans()),
    _op(".repeat({})", st.integers(0, 3)),
    _op(".take({})", st.integers(0, 30)),
    _op(".skip({})", small),
    _op(".shard(3, {})", st.integers(0, 2)),
    _op(".prefetch({})", small),
)
_STREAM_OPS = st.one_of(
    _op(".filter(lambda x: number(x) % {})", st.integers(2, 4)),
    st.just(".flat_map(count_up)"),
    st.just(".flat_map(lambda x: D.range(number(x) % 5).filter(bool).shuffle(2))"),
    _op(".interleave(lambda x: list(count_up(x)), {}, {})", small, small),
    _op(".interleave(count_up, {}, {})", small, small),
    st.just(".ignore_errors(log_warning=False)"),
    _op(".batch({}, collate_fn=list).unbatch()", small),
    _op(".group_by_window(lambda x: number(x) % {}, lambda k, w: [list(w)], {})", small, small),
    _op(".group_by_window(lambda x: number(x) % 4, lambda k, w: w, 3, max_buffered={})", small),
    _op(".map(records).pack({}).map(lambda row: row['tokens'].tolist())", small),
)


def _combined(inner):
    return st.one_of(
        _op("{}.concatenate({})", inner, inner),
        _op("D.zip({}, {})", inner, inner),
        _op(
            "D.sample_from_datasets([{}, {}], [1, {}], None, {})",
            inner,
            inner,
            small,
            st.booleans(),
        ),
        _op(
            "D.choose_from_datasets([{}, {}], D.range(2).repeat(), {})", inner, inner, st.booleans()
        ),
    )


def _pipelines(sources, ops, combined):
    def chained(inner):
        return st.tuples(inner, st.lists(ops, max_size=3)).map(lambda p: p[0] + "".join(p[1]))

    nested = st.recursive(chained(sources), lambda inner: chained(combined(inner)), max_leaves=3)
    return nested.map(Recipe)


indexed = _pipelines(
    st.one_of(_SOURCES, _SOURCES.map("{}.shuffle()".format)), _INDEXED_OPS, _combined
)

anything = _pipelines(
    st.one_of(_SOURCES, _op("D.from_generator(lambda: range({}))", st.integers(0, 20))),
    st.one_of(_INDEXED_OPS, _STREAM_OPS),
    _combined,
)

# These never look at how records are grouped, so lanes must keep exactly the same records.
regrouping = _pipelines(
    st.one_of(_SOURCES, _SOURCES.map("{}.shuffle()".format)).map(
        "{}.filter(lambda x: x % 7)".format
    ),
    st.one_of(
        st.just(".flat_map(records).flat_map(count_up)"),
        st.just(".flat_map(records).map(fails_on_multiples(10**6 + 3)).ignore_errors()"),
        _op(".interleave(records, {}, {})", small, small),
        _op(".shuffle({})", small),
        _op(".repeat({})", st.integers(0, 3)),
        _op(".batch({}, collate_fn=list)", small),
        _op(
            ".flat_map(records).group_by_window(lambda x: x % {}, lambda k, w: [list(w)], {})",
            small,
            small,
        ),
        _op(
            ".flat_map(records).map(lambda x: [x + 1] * (x % 3)).pack({})"
            ".map(lambda row: [t for t in row['tokens'].tolist() if t])",
            small,
        ),
    ),
    lambda inner: st.one_of(
        _op("{}.concatenate({})", inner, inner),
        _op("D.sample_from_datasets([{}, {}], [1, {}])", inner, inner, small),
        _op("{}.concatenate(D.range({}))", inner, small),
    ),
)
