import collections
import dataclasses
import itertools
import threading
import tracemalloc

import numpy as np
import pytest
from harness import outcomes, plain, wait_until

import feedline as fl
from feedline import Dataset as D


def test_ops_mean_what_they_say():
    ds = D.range(10)
    assert list(ds.skip(2).take(5).shard(2, 1)) == [3, 5]
    assert list(ds.take(2).repeat(2).enumerate()) == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert list(D.zip(ds, ds.skip(8))) == [(0, 8), (1, 9)]
    assert list(ds.take(1).concatenate(ds.skip(9))) == [0, 9]
    assert plain(list(ds.batch(4, drop_remainder=True))) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert list(D.range(10, 0, -3).shuffle(1)) == [10, 7, 4, 1]


def test_interleave_takes_blocks_in_turn():
    ds = D.range(1, 4).interleave(lambda x: D.range(x, x + 1).repeat(5), 2, 3)
    assert list(ds) == [1, 1, 1, 2, 2, 2, 1, 1, 2, 2, 3, 3, 3, 3, 3]


def test_len_is_known_or_a_type_error():
    assert len(D.range(10).shuffle().batch(3).repeat(2)) == 8
    assert len(D.range(10).repeat().take(25)) == 25
    with pytest.raises(TypeError, match="endless"):
        len(D.range(3).repeat())
    with pytest.raises(TypeError, match="must be read"):
        len(D.range(3).filter(bool))


def test_each_pass_is_the_next_epoch_and_begins_at_next():
    ds = D.range(50).shuffle()
    iter(ds)
    assert ds.epoch == 0
    first, second = list(ds), list(ds)
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    assert first == list(D.range(50).shuffle())


def test_seed_1_at_epoch_0_is_not_seed_0_at_epoch_1():
    for build in (
        lambda s: D.range(99).shuffle(seed=s),
        lambda s: D.range(99).shuffle().with_seed(s),
    ):
        later = build(0)
        later.set_epoch(1)
        assert list(build(1)) != list(later)


def test_with_seed_reaches_ops_before_and_after_it_but_not_their_own_seeds():
    ds = D.range(50)
    assert list(ds.with_seed(4).shuffle()) == list(ds.shuffle().with_seed(4)) != list(ds.shuffle())
    assert list(ds.shuffle(seed=1).with_seed(4)) == list(ds.shuffle(seed=1))


def test_shuffles_align_only_when_they_are_one_op_or_share_a_seed():
    ds, shuffled = D.range(50), D.range(50).shuffle()
    assert all(a == b for a, b in D.zip(shuffled, shuffled.map(int)))
    assert all(a == b for a, b in D.zip(ds.shuffle(seed=1), ds.shuffle(seed=1)))
    assert any(a != b for a, b in D.zip(ds.shuffle(), ds.shuffle()))


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 10007])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(D.range(size).shuffle()) == list(range(size))


def test_a_large_shuffle_mixes_well():
    order = np.array(list(D.range(20000).shuffle()))
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.03
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


def test_a_shuffle_of_ten_billion_takes_no_memory():
    tracemalloc.start()
    values = list(D.range(10**10).shuffle().skip(9 * 10**9).take(1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(values)) == 1000 and max(values) > 9 * 10**9
    assert peak < 2**20


def test_a_windowed_shuffle_stays_in_its_windows():
    values = list(D.range(25).shuffle(10))
    assert [sorted(values[i : i + 10]) for i in (0, 10, 20)] == [
        list(range(i, min(i + 10, 25))) for i in (0, 10, 20)
    ]


def test_random_map_is_keyed_by_position_and_may_keep_its_generator():
    draws = D.range(20).random_map(lambda _, rng: rng.random())
    first = list(draws)
    assert len(set(first + list(draws))) == 40
    assert list(draws.skip(7)) == first[7:]
    assert [rng.random() for rng in list(D.range(20).random_map(lambda _, rng: rng))] == first


def test_a_failure_names_the_op_and_the_record_and_reading_goes_on(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("x" if name == "b" else "1")

    def parse(path):
        with open(path) as file:
            return int(file.read())

    iterator = iter(D.list_files(tmp_path / "*.txt").map(parse))
    assert next(iterator) == 1
    with pytest.raises(ValueError) as caught:
        next(iterator)
    assert caught.value.__notes__ == [f"Raised in map(parse), on file {tmp_path / 'b.txt'}."]
    assert list(iterator) == [1]


def test_stop_iteration_from_a_function_is_a_failure_and_not_the_end():
    def stops(x):
        return next(iter(range(x)))

    seen = []
    with pytest.raises(RuntimeError, match="StopIteration") as caught:
        for element in D.range(-1, 3).skip(1).map(stops):
            seen.append(element)
    assert isinstance(caught.value.__cause__, StopIteration)
    assert list(D.range(3).map(stops).ignore_errors()) == [0, 0]


def test_an_interrupt_loses_nothing():
    interrupts = [KeyboardInterrupt()]

    def interrupted(x):
        if x == 50 and interrupts:
            raise interrupts.pop()
        return x

    for ds in (D.range(99).map(interrupted), D.range(99).map(interrupted).ignore_errors()):
        interrupts[:], iterator, seen = [KeyboardInterrupt()], iter(ds), []
        with pytest.raises(KeyboardInterrupt):
            for element in iterator:
                seen.append(element)
        assert seen + list(iterator) == list(range(99))


def test_changing_an_element_does_not_change_its_source():
    def bump(row):
        row["x"] += 1
        return row["x"].tolist()

    for source in (
        D.from_sequence([{"x": np.zeros(1)}]),
        D.from_tensor_slices({"x": np.zeros((1, 1))}),
    ):
        assert list(source.repeat(3).map(bump)) == [[1.0]] * 3


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: object
    name: str


def test_structures_keep_their_type_through_batch_and_unbatch():
    def make(i):
        return {
            "p": Point(i, 0.5),
            "s": Sample(np.full(2, i), "n" * i),
            "l": [np.ones(3), i],
            "t": (None,),
        }

    (batch,) = D.range(3).map(make).batch(3)
    assert type(batch["p"]) is Point and batch["p"].x.tolist() == [0, 1, 2]
    assert batch["s"].image.shape == (3, 2) and batch["s"].name == ["", "n", "nn"]
    assert type(batch["l"]) is list and batch["l"][0].shape == (3, 3)
    assert batch["t"] == ([None] * 3,)
    last = list(D.range(3).map(make).batch(3).unbatch())[2]
    assert (
        last["p"] == Point(2, 0.5) and last["s"].name == "nn" and plain(last["l"]) == [[1, 1, 1], 2]
    )


def test_batch_names_the_field_and_both_shapes():
    ragged = D.range(1, 3).map(lambda n: {"a": {"b": np.zeros((n, 2))}}).batch(2)
    with pytest.raises(ValueError, match=r"\['a'\]\['b'\].*\(1, 2\) and \(2, 2\)"):
        list(ragged)
    with pytest.raises(ValueError, match=r"\['a'\].*\['b'\]"):
        list(D.from_sequence([{"a": 1}, {"b": 1}]).batch(2))


def test_odd_values_survive_a_batch():
    import ml_dtypes

    def batch_of(*values):
        return next(iter(D.from_sequence(values).batch(len(values))))

    assert batch_of("a", "long\0") == ["a", "long\0"] and batch_of(b"a\0", b"") == [b"a\0", b""]
    assert batch_of(None, 1) == [None, 1]
    assert batch_of(2**63 + 1, -1).tolist() == [2**63 + 1, -1]
    assert batch_of(np.zeros((0, 3)), np.zeros((0, 3))).shape == (2, 0, 3)
    assert batch_of(np.array(1), np.array(2)).tolist() == [1, 2]
    assert batch_of(*np.arange(8).reshape(4, 2).T).tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    for dtype in (">i4", ml_dtypes.bfloat16):
        batch = batch_of(np.array([1, 2], dtype), np.array([3, 4], dtype))
        assert batch.dtype == dtype and batch.tolist() == [[1, 2], [3, 4]]


def test_tensors_stack_into_tensors():
    torch = pytest.importorskip("torch")
    (batch,) = D.range(1, 3).map(lambda n: torch.ones(n, dtype=torch.bfloat16)).padded_batch(2, 7)
    assert batch.dtype == torch.bfloat16 and batch.tolist() == [[1, 7], [1, 1]]


def test_padding_may_be_given_per_field():
    rows = [{"ids": [1], "labels": []}, {"ids": [2, 3], "labels": [4]}]
    (batch,) = D.from_sequence(rows).padded_batch(2, {"labels": -100})
    assert plain(batch) == {"ids": [[1, 0], [2, 3]], "labels": [[-100], [4]]}
    assert batch["labels"].dtype == np.int64
    with pytest.raises(ValueError, match="lables"):
        list(D.from_sequence(rows).padded_batch(2, {"lables": -100}))


def test_pack_carries_a_sequence_into_the_next_row():
    rows = plain(list(D.from_sequence([[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10]]).pack(4, -1)))
    assert [row["tokens"] for row in rows] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, -1, -1]]
    assert [row["segment_ids"] for row in rows] == [[1, 1, 1, 2], [1, 1, 1, 1], [1, 2, 0, 0]]
    assert [row["positions"] for row in rows] == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 0, 0]]


def test_prefetch_works_ahead_on_a_thread_that_ends_with_its_iterator():
    threads = {}
    iterator = iter(
        D.range(10**6).map(lambda x: threads.setdefault(x, threading.current_thread())).prefetch(3)
    )
    next(iterator)
    wait_until(lambda: 3 in threads)
    assert threads[3] is not threading.current_thread()
    del iterator
    wait_until(lambda: not threads[3].is_alive())
    assert len(threads) < 10**4


def test_repeating_nothing_endlessly_is_an_error():
    with pytest.raises(ValueError, match="nothing to repeat"):
        D.range(0).repeat()
    with pytest.raises(ValueError, match="nothing to repeat"):
        next(iter(D.range(5).filter(lambda _: False).repeat().ignore_errors()))


def test_skipping_a_long_stream_holds_none_of_it():
    tracemalloc.start()
    stream = D.from_generator(lambda: (bytes(1000) for _ in itertools.count()))
    assert len(outcomes(D.sample_from_datasets([stream.skip(50_000)]), 1)) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 2**20


def test_per_process_builds_once():
    built = []
    model = fl.per_process(lambda: built.append(1) or 7)
    assert list(D.range(3).map(lambda x: x + model())) == [7, 8, 9] and built == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.batch(0), "batch size must be at least 1"),
        (lambda ds: ds.take(2.5), "take's n must be an integer, not 2.5"),
        (lambda ds: ds.shard(2, 2), "index must be at most 1"),
        (lambda ds: ds.map(3), "map's argument must be a function"),
        (lambda ds: ds.repeat().shuffle(), "needs a buffer_size"),
        (lambda ds: ds.filter(bool).shuffle(), "needs a buffer_size"),
        (lambda ds: ds.concatenate([1]), "concatenate needs one Dataset"),
        (lambda ds: ds.ignore_errors("x"), "exception classes"),
        (lambda ds: D.from_sequence(iter([])), "from_generator takes an iterable"),
        (
            lambda ds: D.from_tensor_slices({"a": [1], "b": [1, 2]}),
            r"\['a'\] has 1, .*\['b'\] has 2",
        ),
        (lambda ds: D.list_files("/no/such/*.jpg"), "No file matches"),
        (lambda ds: [ds := ds.map(str) for _ in range(101)], "may be 100 ops deep"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        call(D.range(5))


def test_the_deepest_pipeline_runs():
    ds = D.range(5)
    for _ in range(99):
        ds = ds.filter(bool)
    assert list(ds) == list(ds.distribute("inline", lanes=1)) == [1, 2, 3, 4]


@pytest.mark.parametrize("size", [1, 3, 1024])
@pytest.mark.parametrize("count", [None, 2000])
def test_a_short_shuffled_source_repeats_as_any_other_input_does(size, count):
    shuffled = fl.Dataset.range(size).shuffle()
    quick, general = (
        ds.repeat(count).with_seed(3).shard(size + 1, 0).take(1100).batch(1100)
        for ds in (shuffled, shuffled.map(int))
    )
    for _ in range(2):
        assert [batch.tolist() for batch in quick] == [batch.tolist() for batch in general]
