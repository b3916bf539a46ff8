import contextlib
import json
import os
import random

import numpy as np
import pytest
from harness import outcomes, plain, ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import Tally, in_step_order, stream

import feedline as fl
from feedline import Dataset as D

forms = pytest.mark.parametrize("form", [lambda ds: ds, stream], ids=["indexed", "stream"])


@pytest.fixture
def group(address, job):
    """Opens the ranks of one job, and closes them after the test."""
    with contextlib.ExitStack() as stack:

        def open_ranks(dataset, count, **options):
            loaders = ranks(
                dataset, options.pop("at", address), count, **{"job_name": job, **options}
            )
            return list(map(stack.enter_context, loaders))

        yield open_ranks


@forms
@pytest.mark.parametrize(
    ("last_step", "tail"), [("drop", []), ("uneven", [8, 9]), ("pad", [8, 9, 8, 9])]
)
def test_the_last_step(group, form, last_step, tail):
    dataset = form(D.range(10))
    order = list(dataset.distribute("inline", lanes=3))
    loaders = group(dataset, 4, last_step=last_step, lanes=3)
    found = in_step_order([loader.with_padding_flag() for loader in loaders])
    assert found == [(order[i], n >= 10) for n, i in enumerate([*range(8), *tail])]
    if dataset._op.indexed:
        assert sum(map(len, loaders)) == len(found)


@forms
@pytest.mark.parametrize(
    ("size", "last_step", "expected"),
    [(0, "pad", 0), (3, "drop", 0), (3, "uneven", 3), (3, "pad", 8)],
)
def test_fewer_elements_than_ranks(group, form, size, last_step, expected):
    assert len(in_step_order(group(form(D.range(size)), 8, last_step=last_step))) == expected


def test_one_file_for_eight_ranks_read_one_after_another(group):
    loaders = group(D.range(1).flat_map(lambda _: range(803)), 8, last_step="drop")
    assert [list(loader) for loader in loaders] == [list(range(rank, 800, 8)) for rank in range(8)]


def test_a_mix_of_unknown_length_gives_equal_steps(group):
    mix = D.sample_from_datasets([D.range(50), D.range(100, 400)], stop_on_empty_dataset=True)
    expected = list(mix)
    assert in_step_order(group(mix, 3, last_step="drop")) == expected[: len(expected) // 3 * 3]


def test_ranks_of_a_stream_share_its_work(group, tmp_path):
    tally = Tally(tmp_path)
    dataset = (
        D.range(12).flat_map(lambda n: range(1000 * n, 1000 * n + 17 * n)).map(tally).filter(bool)
    )
    elements = in_step_order(group(dataset.concatenate(D.range(0)), 5, last_step="uneven"))
    assert sorted(elements) == [x for n in range(12) for x in range(1000 * n, 1000 * n + 17 * n)]
    # This epoch, the next one read ahead, and a replay of any task that has been moved.
    assert len(tally.calls()) <= 3 * len(elements)


@forms
def test_equal_indices_get_equal_elements_computed_once(group, form):
    dataset = form(D.range(10**6)).map(lambda _: (os.getpid(), np.random.default_rng().random()))
    twins = [group(dataset, 2, last_step="drop") for _ in range(2)]
    for loaders in twins:  # The dispatcher learns that there are twins as they join.
        in_step_order(loaders, 2)
    for loaders in twins:
        for loader in loaders:
            loader.set_epoch(7)
    pairs = zip(in_step_order(twins[0], 300), in_step_order(twins[1], 300), strict=True)
    # The dispatcher may move a few tasks in between, if it finds an executor slow.
    unmoved = [(one, other) for one, other in pairs if one[0] == other[0]]
    assert len(unmoved) >= 300 and all(one == other for one, other in unmoved)


def sentences(sizes):
    def read(file):
        lengths = random.Random(file)
        return [[file + 1] * lengths.randint(1, 29) for _ in range(sizes[file])]

    return D.range(len(sizes)).flat_map(read)


def bucketed(dataset, per_step):
    return dataset.bucket_by_sequence_length(
        len, [10, 20, 30], [2] * 4, per_step, pad_to_boundary=True
    )


def steps_of(elements, count):
    return [elements[i : i + count] for i in range(0, len(elements), count)]


def fails_now_and_then(sentence):
    return sentence if len(sentence) != 13 else 1 // 0


@pytest.mark.parametrize("failing", [False, True])
def test_coordinated_steps_stay_in_one_bucket(group, failing):
    dataset = sentences([5, 400, 400])
    dataset = bucketed(dataset.map(fails_now_and_then) if failing else dataset, 4)
    steps = steps_of(in_step_order(group(dataset, 4, last_step="uneven", lanes=3)), 4)
    widths = [{None if batch is None else batch.shape[1] for batch in step} for step in steps]
    assert all(len(each) == 1 for each in widths[:-1])  # Buckets with under 4 left share a step.
    assert ({None} in widths) == failing
    rows = sum(len(batch) for step in steps for batch in step if batch is not None)
    assert rows == sum(len(batch) for batch in dataset.ignore_errors(log_warning=False))


def test_coordinated_steps_on_endless_data_and_after_dropped_failures(group):
    dataset = bucketed(sentences([50, 400]).repeat().map(fails_now_and_then), 4).ignore_errors(
        log_warning=False
    )
    steps = steps_of(in_step_order(group(dataset, 2, lanes=3), 400), 2)
    assert all(a.shape == b.shape for a, b in steps)


def test_the_users_own_windows_are_coordinated(group):
    dataset = D.range(600).shuffle().group_by_window(lambda x: x % 5, lambda _, window: window, 3)
    steps = steps_of(in_step_order(group(dataset, 3, last_step="drop", lanes=4)), 3)
    assert len(steps) == 200 and all(len({x % 5 for x in step}) == 1 for step in steps)


def test_a_rank_count_that_does_not_divide_batches_per_step_is_refused():
    with pytest.raises(ValueError, match="3 ranks do not divide batches_per_step=4"):
        ranks(bucketed(sentences([9]), 4), "inline", 3, last_step="drop")


def test_a_rank_that_peeks_alone_is_caught(group):
    loaders = group(D.range(100), 10)
    next(iter(loaders[0]))
    with pytest.raises(fl.ServiceError, match=r"(?i)rank 0 .*rank \d|rank \d .*rank 0"):
        in_step_order(loaders)


def test_a_rank_that_leaves_a_later_epoch_alone_is_caught(group):
    loaders = group(D.range(100), 2)
    in_step_order(loaders)
    next(iter(loaders[0]))
    with pytest.raises(fl.ServiceError, match=r"Rank 0 left epoch 1 after 1 step.* rank 1"):
        in_step_order(loaders)


def test_a_rank_that_did_not_load_the_state_is_caught(group):
    dataset = D.range(100)
    outcomes(dataset, 40)
    loaders = group(dataset, 2)
    loaders[0].load_state_dict(dataset.state_dict())
    with pytest.raises(fl.ServiceError, match="began at different places"):
        in_step_order(loaders)


def test_leaving_early_together_or_peeking_before_set_epoch_is_fine(group):
    loaders = group(D.range(100), 2)
    next(iter(loaders[0]))
    for loader in loaders:
        loader.set_epoch(0)
    assert [len(in_step_order(loaders, steps)) for steps in (7, 1, None)] == [14, 2, 100]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (D.range(12), {"num_consumers": 3}, "num_consumers=2, and this consumer has 3"),
        (D.range(12), {"consumer_index": None, "num_consumers": None}, "first-come queue"),
        (D.range(12), {"trainer_id": "a"}, "by trainer_id"),
        (D.range(12), {"last_step": "pad"}, "last_step=None"),
        (D.range(12), {"processing_mode": "off", "lanes": 2}, "processing_mode='dynamic'"),
        (D.range(14), {}, r"another pipeline: that one has range.*12"),
    ],
)
def test_a_consumer_that_disagrees_is_refused_and_the_job_goes_on(
    group, address, job, dataset, options, message
):
    iterators = list(map(iter, group(D.range(12), 2)))
    assert in_step_order(iterators, 2) == [0, 1, 2, 3]
    with pytest.raises(fl.ServiceError, match=message):
        next(
            iter(
                dataset.distribute(
                    address, **{"job_name": job, "consumer_index": 1, "num_consumers": 2, **options}
                )
            )
        )
    assert in_step_order(iterators) == list(range(4, 12))


RESUMED = {
    "indexed": (D.range(41).shuffle(), {}),
    "lanes": (
        D.range(9).shuffle().flat_map(lambda n: range(10 * n, 11 * n)).shuffle(3),
        {"lanes": 4},
    ),
    "blocks and leftovers": (
        stream(D.range(90)).batch(4, collate_fn=list),
        {"lanes": 5, "block_length": 3},
    ),
    "repeated leftovers": (stream(D.range(25)).batch(3, collate_fn=list).repeat(3), {"lanes": 3}),
    "windows": (
        D.range(50).group_by_window(lambda x: x % 3, lambda _, w: w, 4),
        {"lanes": 2, "block_length": 4},
    ),
    "failures": (D.range(40).map(lambda x: x // (x % 9 != 0)).filter(bool), {"lanes": 3}),
    "endless": (stream(D.range(9)).repeat().take(40), {"lanes": 4}),
    "copies": (D.range(11).shuffle(), {"lanes": 3, "processing_mode": "off"}),
}
legs = st.lists(
    st.tuples(st.integers(1, 5), st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=3
)


def check_resumes(name, legs, last_step, open_ranks):
    """Each leg has a number of ranks, of steps, and the rank whose state restores the next."""
    dataset, options = RESUMED[name]
    unbroken = dataset.distribute("inline", **options)
    epochs = [in_step_order([unbroken]), in_step_order([unbroken])]
    state, seen = None, []
    for number, (count, steps, saver) in enumerate([*legs, (legs[0][0] % 5 + 1, None, 0)]):
        # Only the first leg is told how the job is cut: the state says it from then on.
        mode = {"processing_mode": options.get("processing_mode", "dynamic")}
        loaders = open_ranks(
            number, dataset, count, last_step=last_step, **(mode if state else options)
        )
        for loader in loaders if state else ():
            loader.load_state_dict(state)
            loader.set_epoch(0)
        pairs = in_step_order([loader.with_padding_flag() for loader in loaders], steps)
        seen += [pair and pair[0] for pair in pairs if not (pair and pair[1])]
        seen = seen[: len(epochs[0])] if seen[-1:] == [None] else seen  # A failure has no flag.
        state = json.loads(json.dumps(loaders[saver % count].state_dict()))
    assert seen == epochs[0]
    assert in_step_order(loaders)[: len(epochs[1])] == epochs[1]


@pytest.mark.parametrize("name", RESUMED)
@given(legs)
@settings(max_examples=10)
def test_stop_at_any_step_and_resume_on_any_number_of_ranks(name, legs):
    check_resumes(
        name,
        legs,
        "pad",
        lambda _, dataset, count, **options: ranks(dataset, "inline", count, **options),
    )


@pytest.mark.parametrize("name", RESUMED)
def test_resume_on_another_cluster(name, group, address, small_address, job):
    def open_ranks(leg, dataset, count, **options):
        at = (address, small_address)[leg % 2]
        return group(dataset, count, at=at, job_name=f"{job}-{leg}", **options)

    check_resumes(name, [(2, 4, 1), (3, 4, 2)], "pad", open_ranks)


def test_inside_an_uneven_last_step_there_is_no_state():
    loaders = ranks(D.range(5), "inline", 2, last_step="uneven")
    iterators = list(map(iter, loaders))
    in_step_order(iterators, 2)
    before = loaders[1].state_dict()
    assert next(iterators[0]) == 4
    with pytest.raises(fl.StateError, match="uneven last step"):
        loaders[0].state_dict()
    in_step_order(iterators)
    assert loaders[0].state_dict() == loaders[1].state_dict()
    for loader in loaders:
        loader.load_state_dict(before)
    assert [list(loader) for loader in loaders] == [[4], []]


def test_a_resume_that_leaves_a_short_last_step_asks_for_the_choice():
    (loader, _) = ranks(D.range(12), "inline", 2)
    outcomes(loader, 1)
    with pytest.raises(ValueError, match="10 elements do not divide among 3 ranks"):
        ranks(D.range(12), "inline", 3)[0].load_state_dict(loader.state_dict())


def test_ops_after_distribute_that_keep_state_tie_it_to_the_ranks():
    def build(count):
        return [loader.batch(2) for loader in ranks(D.range(24), "inline", count)]

    first, same, other = build(2), build(2), build(3)
    in_step_order(first, 2)
    for loader in same + other:
        loader.load_state_dict(first[0].state_dict())
    assert plain(in_step_order(same, 1)) == [[8, 10], [9, 11]]
    with pytest.raises(fl.StateError, match="tie it to that number of ranks"):
        next(iter(other[0]))


def test_one_ranks_state_restores_lanes_it_never_read_without_a_long_replay(group, tmp_path, job):
    tally = Tally(tmp_path, 0.001)
    dataset = D.range(10**9).repeat().map(tally).filter(lambda _: True)
    loaders = group(dataset, 2, lanes=2)
    iterators = list(map(iter, loaders))
    in_step_order(iterators, 1500)
    state = loaders[0].state_dict()
    expected = in_step_order(iterators, 3)
    for loader in loaders:
        loader.close()
    tally.path.write_text("")
    resumed = group(dataset, 2, job_name=f"{job}-resumed")
    for loader in resumed:
        loader.load_state_dict(state)
    assert in_step_order(resumed, 3) == expected
    assert min(record for _, record in tally.calls()) > 100
