"""Streams in lanes, run inline. The in-process run is the oracle."""

from collections import Counter

import numpy as np
import pytest
import strategies
from harness import outcomes, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import fails_on_multiples, records

from feedline import Dataset as D
from feedline.pipeline.order import Order
from feedline.pipeline.planner import plan_of


def in_lanes(dataset, lanes, **options):
    return dataset.distribute("inline", lanes=lanes, **options)


def stream(n):
    return D.range(n).filter(lambda _: True)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=5), st.integers(1, 3), st.integers(0, 7))
def test_the_order_is_round_robin_over_the_lanes_that_have_not_ended(blocks, block, closing):
    expected = [
        (lane, turn * block + i)
        for turn in range(max(blocks))
        for lane in range(len(blocks))
        if turn < blocks[lane]
        for i in range(block)
    ] + [(len(blocks), i) for i in range(closing)]
    order = Order(
        len(blocks), block, True, dict(enumerate([*(n * block for n in blocks), closing]))
    )
    assert order.total == len(expected)
    assert list(zip(*order.locate(np.arange(order.total)))) == expected
    for step in range(1, 5):
        positions = range(step - 1, order.total // step * 2 if step > 2 else order.total, step)
        found = {
            int(place): (lane, int(inner))
            for lane, part in enumerate(order.split(positions))
            for inner, place in zip(*part, strict=True)
        }
        assert found == dict(enumerate(expected[p] for p in positions))
    for position in range(order.total + 1):
        counts = Counter(lane for lane, _ in expected[:position])
        assert order.counts(position) == [counts[lane] for lane in range(len(blocks) + 1)]


@given(strategies.regrouping, st.integers(1, 9), st.integers(1, 3))
@settings(max_examples=100)
def test_lanes_keep_the_records_and_make_no_more_groups(recipe, lanes, block):
    assert plan_of(recipe.build()._op).divisible
    expected = plain(list(recipe.build()))
    found = plain(list(in_lanes(recipe.build(), lanes, block_length=block)))
    assert Counter(records(found)) == Counter(records(expected))
    assert len(found) == len(expected)


@given(strategies.anything)
@settings(max_examples=60)
def test_one_lane_is_the_in_process_order(recipe):
    loader = in_lanes(recipe.build(), 1, block_length=1)
    assert outcomes(loader, 200) == outcomes(recipe.build(), 200)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: D.zip(stream(200), stream(200)), "zip"),
        (lambda: stream(200).take(100), "take"),
        (lambda: stream(200).enumerate(), "enumerate"),
        (lambda: stream(200).skip(5), "skip"),
        (lambda: stream(200).shard(3, 1), "shard"),
        (lambda: D.from_generator(lambda: range(9)), "from_generator"),
        (
            lambda: D.choose_from_datasets([stream(9)] * 2, D.range(2).repeat()),
            "choose_from_datasets",
        ),
        (lambda: D.sample_from_datasets([stream(9)] * 2, None, 0, True), "sample_from_datasets"),
        (lambda: stream(9).batch(2).concatenate(D.range(3).repeat()), "batch"),
    ],
)
def test_what_lanes_would_get_wrong_runs_in_one_lane_and_warns_once(build, name, caplog, capsys):
    loader = in_lanes(build(), 4)
    assert outcomes(loader, 300) == outcomes(build(), 300)
    outcomes(loader, 1)
    (warning,) = caplog.messages
    assert "one lane" in warning and f"because {name} " in warning
    build().explain()
    assert f"1 lane, because {name} " in capsys.readouterr().out


def test_a_final_take_on_an_endless_stream_applies_to_the_merged_order(caplog):
    endless = stream(50).repeat()
    loader = in_lanes(endless.take(100).map(str), 4)
    assert list(loader) == list(map(str, outcomes(in_lanes(endless, 4), 100)))
    assert len(loader) == 100 and not caplog.messages


def test_lanes_do_not_lock_on_to_a_period_or_end_on_an_empty_share():
    assert outcomes(in_lanes(D.range(2).repeat().filter(lambda x: x % 2 == 0), 2), 50) == [0] * 50
    assert outcomes(in_lanes(stream(1).repeat(), 8), 50) == [0] * 50
    with pytest.raises(ValueError, match="nothing to repeat"):
        next(iter(in_lanes(D.range(5).filter(lambda _: False).repeat(), 2)))


def test_an_endless_stream_keeps_each_records_frequency():
    files = D.from_sequence([90, 10]).repeat().flat_map(lambda n: [n] * n)
    assert outcomes(files.distribute("inline"), 40_000).count(10) / 40_000 == pytest.approx(
        0.1, abs=0.02
    )


@pytest.mark.parametrize(
    "small",
    [
        D.from_sequence("abc").repeat(),
        D.from_sequence("abc").filter(bool).repeat(),
        D.range(1).flat_map(lambda _: map(str, range(10**5))),
    ],
    ids=["three records", "three records of a stream", "one file"],
)
def test_a_mix_gives_a_small_input_its_weight_in_64_lanes(small):
    mix = D.sample_from_datasets([stream(10**6), small], [3, 1])
    drawn = [x for x in outcomes(in_lanes(mix, 64), 3200) if isinstance(x, str)]
    assert len(drawn) / 3200 == pytest.approx(0.25, abs=0.03)
    assert len(set(drawn)) in (3, len(drawn))


def test_a_batch_still_draws_from_a_whole_cycle_of_files():
    ds = D.range(64).interleave(lambda file: [file] * 100, cycle_length=32).batch(32)
    loader = ds.distribute("inline")
    assert {len(set(batch)) for batch in loader} == {32}
    assert loader.stats()["lanes"] == 2


@pytest.mark.parametrize("lanes", [2, 7, 64])
def test_dropping_the_remainder_loses_under_one_batch(lanes):
    ds = D.range(1000).filter(lambda x: x % 3).batch(32, drop_remainder=True)
    assert len(set(records(plain(list(in_lanes(ds, lanes)))))) == 666 // 32 * 32
    assert len(list(in_lanes(ds.repeat(3), lanes))) == len(list(ds.repeat(3)))


def test_under_an_endless_repeat_batches_stay_full():
    batches = outcomes(in_lanes(stream(50).batch(8).map(lambda batch: batch).repeat(), 4), 500)
    assert {len(batch) for batch in batches} == {8}
    assert max(Counter(records(batches)).values()) < 1.2 * 500 * 8 / 50


def test_a_pass_fails_only_if_all_of_every_lane_did():
    def read(file):
        return [fails_on_multiples(4)(file)] * 3

    loader = in_lanes(D.range(1, 5).flat_map(read).ignore_errors(), 4)
    assert sorted(loader) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert loader.stats()["dropped"] == 1
    with pytest.raises(RuntimeError, match=r"(?s)dropped all 4 .*bad"):
        list(in_lanes(D.range(0, 16, 4).flat_map(read).ignore_errors(), 4))


def test_a_repeated_window_never_holds_one_record_twice():
    ds = D.range(6).group_by_window(lambda x: x % 5, lambda _, w: [list(w)], 4).repeat()
    assert all(len(set(window)) == len(window) for window in outcomes(in_lanes(ds, 3), 200))


def test_only_a_small_share_of_buckets_goes_through_the_closing_lane():
    ds = D.range(50_000).bucket_by_sequence_length(lambda x: x * 7919 % 10, range(1, 10), [32] * 10)
    loader = ds.distribute("inline")
    iterator = iter(loader)
    batches = [next(iterator)]
    book = loader._subscription._readers[0].book
    batches += iterator
    assert sum(map(len, batches)) == 50_000
    assert len(book.lanes) > 8 and 0 < book.lanes[-1].length < 0.1 * len(batches)


def test_processing_mode_off_runs_differently_seeded_copies():
    loader = in_lanes(D.range(20).shuffle(), 3, processing_mode="off")
    found = list(loader)
    copies = [tuple(found[lane::3]) for lane in range(3)]
    assert len(loader) == 60 and len(set(copies)) == 3
    assert all(sorted(copy) == list(range(20)) for copy in copies)
    blocks = in_lanes(stream(5), 3, processing_mode="off", block_length=2)
    assert Counter(blocks) == dict.fromkeys(range(5), 3)


def test_the_default_number_of_lanes_keeps_buffers_modest():
    def lanes(dataset):
        return plan_of(dataset._op).lanes

    assert lanes(stream(10**6)) == 64 and lanes(stream(5)) == 5
    assert lanes(stream(10**6).shuffle(10_000)) == 4
    assert [lanes(stream(n).batch(100)) for n in (300, 1000, 10_000)] == [1, 4, 16]
    assert lanes(stream(1000).repeat().batch(100)) == 8
