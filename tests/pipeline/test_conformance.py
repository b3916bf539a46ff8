"""What every op must do: restore anywhere, in chunks of any size, with a failure anywhere."""

import json

import numpy as np
import pytest
import strategies
from harness import outcomes, plain
from hypothesis import HealthCheck, given, settings

from feedline import Dataset as D
from feedline.pipeline import pacing
from feedline.pipeline.chunk import Failure
from feedline.pipeline.context import Context, Run, Runtime

N = 11


def as_list(_, window):
    return [list(window)]


def numbers(n):
    yield from range(n % 4)


OPS = {
    "map": lambda ds: ds.map(lambda x: x * 2),
    "random_map": lambda ds: ds.random_map(lambda x, rng: (x, int(rng.integers(10**6)))),
    "filter": lambda ds: ds.filter(lambda x: x % 3),
    "flat_map of lists": lambda ds: ds.flat_map(lambda x: [x] * (x % 3)),
    "flat_map of generators": lambda ds: ds.flat_map(numbers),
    "flat_map of datasets": lambda ds: ds.flat_map(
        lambda x: D.range(x % 5).filter(bool).shuffle(2)
    ),
    "interleave": lambda ds: ds.interleave(lambda x: range(x, x + x % 6), 3, 2),
    "shuffle": lambda ds: ds.shuffle(4),
    "batch": lambda ds: ds.batch(3),
    "batch dropping": lambda ds: ds.batch(3, drop_remainder=True),
    "padded_batch": lambda ds: ds.map(np.arange).padded_batch(4),
    "unbatch": lambda ds: ds.batch(3).unbatch(),
    "repeat": lambda ds: ds.shuffle(3).repeat(2),
    "endless repeat": lambda ds: ds.shuffle(3).repeat().take(2 * N + 3),
    "take": lambda ds: ds.take(7),
    "skip": lambda ds: ds.skip(3),
    "shard": lambda ds: ds.shard(3, 1),
    "enumerate": lambda ds: ds.enumerate(),
    "concatenate": lambda ds: ds.concatenate(D.range(0)).concatenate(ds.map(str)),
    "zip": lambda ds: D.zip(D.range(20).filter(bool), ds),
    "prefetch": lambda ds: ds.prefetch(3),
    "with_seed": lambda ds: ds.shuffle(5).with_seed(3),
    "choose": lambda ds: D.choose_from_datasets([ds, D.range(3)], D.range(2).repeat(), False),
    "choose by it": lambda ds: D.choose_from_datasets([D.range(9)] * 2, ds.map(lambda x: x % 2)),
    "sample": lambda ds: D.sample_from_datasets([ds, D.range(50, 54)], [2, 1]),
    "sample stopping": lambda ds: D.sample_from_datasets([ds, D.range(50, 70)], None, 1, True),
    "ignore_errors": lambda ds: ds.map(lambda x: 12 // (x % 4)).ignore_errors(ZeroDivisionError),
    "group_by_window": lambda ds: ds.group_by_window(lambda x: x % 3, lambda _, w: w, 3),
    "bounded windows": lambda ds: ds.group_by_window(lambda x: x % 4, as_list, 3, max_buffered=4),
    "buckets": lambda ds: ds.map(np.arange).bucket_by_sequence_length(len, [4, 8], [2, 2, 1], 2),
    "pack": lambda ds: ds.map(np.arange).pack(4),
}
INPUTS = {
    "indexed": lambda: D.range(N),
    "stream": lambda: D.from_generator(lambda: range(N)),
}

every_op = pytest.mark.parametrize("op", OPS)
every_input = pytest.mark.parametrize("source", INPUTS)


def failing_at(position):
    def check(x):
        if x == position:
            raise KeyError("planted")
        return x

    return check


def through_json(state):
    return json.loads(json.dumps(state))


def check_restores(build):
    """At every position, into a pipeline built afresh; and once more from the restored one."""
    expected, iterator = outcomes(build()), iter(build())
    for position in range(len(expected) + 2):
        restored, again = iter(build()), iter(build())
        restored.load_state_dict(through_json(iterator.state_dict()))
        first = outcomes(restored, 2)
        again.load_state_dict(through_json(restored.state_dict()))
        assert first + outcomes(again) == expected[position:], f"restored at {position}"
        outcomes(iterator, 1)


def read_in_chunks(dataset, size):
    """Straight from the node, saving it and loading a fresh one after each chunk."""

    def fresh():
        return Context.of(Run(dataset._op, Runtime()), 0).open(dataset._op)

    node, results = fresh(), []
    while True:
        start = len(results)
        promised = node.size(start + size) - start if start % 2 else None
        chunk = node.get(range(start, start + size))
        assert promised in (None, len(chunk))
        results += [
            ("failed", str(x.error)) if type(x) is Failure else plain(x) for x in chunk.elements
        ]
        if len(chunk) < size:
            return results
        state, node = through_json(node.save()), fresh()
        node.load(state)


@every_op
@every_input
@pytest.mark.parametrize("chunk", [1, 4096])
def test_restores_at_every_position(op, source, chunk, dense_marks, monkeypatch):
    monkeypatch.setattr(pacing, "MAX_CHUNK", chunk)
    check_restores(lambda: OPS[op](INPUTS[source]().map(failing_at(5))))


@every_op
def test_restores_from_sparse_marks(op):
    check_restores(lambda: OPS[op](INPUTS["stream"]()))


@every_op
@every_input
def test_chunk_size_changes_nothing(op, source, dense_marks):
    def build():
        return OPS[op](INPUTS[source]().map(failing_at(5)))

    expected = outcomes(build())
    assert expected
    for size in (1, 2, 3, 7, 100):
        assert read_in_chunks(build(), size) == expected


@every_op
def test_a_stream_gives_what_an_index_gives(op):
    assert outcomes(OPS[op](INPUTS["stream"]())) == outcomes(OPS[op](INPUTS["indexed"]()))


@every_op
@every_input
def test_a_failure_at_any_position_is_raised_and_reading_goes_on(op, source):
    clean = outcomes(OPS[op](INPUTS[source]()))
    unread = {"take": range(7, N), "skip": range(3), "batch dropping": range(9, N)}
    unread["shard"] = [p for p in range(N) if p % 3 != 1]
    for position in range(N):
        dataset = OPS[op](INPUTS[source]().map(failing_at(position)))
        results = outcomes(dataset)
        failed = [i for i, result in enumerate(results) if result == ("failed", "'planted'")]
        assert bool(failed) == (position not in unread.get(op, ()))
        if dataset._op.positional and op != "choose by it":
            assert [r for i, r in enumerate(results) if i not in failed] == [
                r for i, r in enumerate(clean) if i not in failed
            ]
        else:
            assert len(results) >= len(clean) - 5


@given(strategies.anything)
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
def test_random_pipelines_conform(dense_marks, recipe):
    expected = outcomes(recipe.build(), 300)
    if len(expected) < 300:
        for size in (3, 16):
            assert read_in_chunks(recipe.build(), size) == expected
        length = recipe.build()._op.length
        assert length in (None, len(expected))
    if len(expected) < 30:
        check_restores(recipe.build)
