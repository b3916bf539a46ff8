import numpy as np
import pytest
from harness import plain
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import Dataset as D

DTYPES = {"tokens": np.int64, "segment_ids": np.int32, "positions": np.int32}
tokens = st.sampled_from([0, 7, 2**16 - 1, 2**16, 2**32 - 1, 2**32, -1])


def packed_by_hand(sequences, length):
    flat = [(token, number) for number, sequence in enumerate(sequences) for token in sequence]
    rows = []
    for start in range(0, len(flat), length):
        values, owners = zip(*flat[start : start + length])
        padding = [0] * (length - len(values))
        rows.append(
            {
                "tokens": [*values, *(-5 for _ in padding)],
                "segment_ids": [len(set(owners[: i + 1])) for i in range(len(owners))] + padding,
                "positions": [owners[:i].count(each) for i, each in enumerate(owners)] + padding,
            }
        )
    return rows


@settings(max_examples=60)
@given(st.lists(st.lists(tokens, max_size=9), max_size=40), st.integers(1, 6), st.integers(1, 4))
def test_rows_and_batches_are_those_of_a_plain_loop(sequences, length, n):
    expected, rows = packed_by_hand(sequences, length), D.from_sequence(sequences).pack(length, -5)
    assert plain(list(rows)) == expected
    groups = [expected[start : start + n] for start in range(0, len(expected), n)]
    batches = list(rows.batch(n))
    assert plain(batches) == [{k: [row[k] for row in group] for k in DTYPES} for group in groups]
    for element in [*rows, *batches]:
        assert {name: array.dtype for name, array in element.items()} == DTYPES


@pytest.mark.parametrize("batch_size", [None, 4])
def test_served_rows_keep_their_tokens_where_lanes_need_different_widths(address, batch_size):
    def sequence(i):
        return [i if i % 500 else i << 20] * 8

    rows = D.range(4000).map(sequence).pack(16)
    with (rows.batch(batch_size) if batch_size else rows).distribute(address, lanes=8) as loader:
        elements = list(loader)
    whole = {name: np.vstack([each[name] for each in elements]) for name in DTYPES}
    assert sorted(whole["tokens"].reshape(-1, 8).tolist()) == sorted(map(sequence, range(4000)))
    assert (whole["segment_ids"] == [1] * 8 + [2] * 8).all()
    assert (whole["positions"] == [*range(8)] * 2).all()
    assert all(array.flags.writeable for each in elements for array in each.values())
