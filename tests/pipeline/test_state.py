import json

import pytest
from harness import outcomes

import feedline as fl
from feedline import Dataset as D

builds = pytest.mark.parametrize(
    "build",
    [
        lambda: D.range(9).shuffle(),
        lambda: D.range(9).shuffle().filter(lambda _: True),
        lambda: D.range(9).shuffle().distribute("inline"),
        lambda: D.range(9).shuffle().filter(lambda _: True).distribute("inline"),
        lambda: D.range(9).shuffle().distribute("inline").map(int).prefetch(2),
        lambda: D.range(9).shuffle().distribute("inline").filter(lambda _: True),
    ],
)


def resumed(build, source):
    dataset = build()
    dataset.load_state_dict(json.loads(json.dumps(source.state_dict())))
    return dataset


@builds
def test_a_dataset_resumes_inside_an_epoch_and_goes_on(build):
    unbroken, broken = build(), build()
    epochs = [list(unbroken) for _ in range(3)]
    list(broken)
    outcomes(broken, 4)
    for named in (False, True):
        dataset = resumed(build, broken)
        assert dataset.epoch == 1
        if named:
            dataset.set_epoch(1)
        assert [list(dataset), list(dataset)] == [epochs[1][4:], epochs[2]]
    dataset = resumed(build, broken)
    dataset.set_epoch(0)
    assert list(dataset) == epochs[0]


@builds
@pytest.mark.parametrize("steps", [9, 10])
def test_resumed_at_the_very_end_it_goes_on_unless_that_epoch_is_named(build, steps):
    broken = build()
    outcomes(broken, steps)
    named = resumed(build, broken)
    named.set_epoch(0)
    assert list(named) == []
    assert list(resumed(build, broken)) == list(named) == list(broken)


@builds
def test_the_keys_never_change(build):
    dataset = build()
    shapes = []
    for steps in (0, 1, 10):
        outcomes(dataset, steps)
        shapes.append({key: type(value) for key, value in dataset.state_dict().items()})
    assert shapes[0] == shapes[1] == shapes[2]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: D.range(8).shuffle().batch(2), r"range\(0, 9\).*range\(0, 8\)"),
        (lambda: D.range(9).shuffle().batch(3), r"batch\(n=2.*batch\(n=3"),
        (lambda: D.range(9).shuffle(seed=1).batch(2), "seed=None.*seed=1"),
        (
            lambda: D.range(9).shuffle().with_seed(1).batch(2),
            r"nothing where this one has with_seed",
        ),
        (lambda: D.range(9).batch(2), r"shuffle.* where this one has nothing"),
    ],
)
def test_a_state_from_another_pipeline_is_refused_naming_the_difference(other, message):
    with pytest.raises(fl.StateError, match=message):
        resumed(other, D.range(9).shuffle().batch(2))


def test_other_weights_and_files_are_refused(tmp_path):
    def mix(weights):
        return D.sample_from_datasets([D.range(3), D.range(3)], weights)

    with pytest.raises(fl.StateError, match=r"weights=\(1.0, 2.0\)"):
        resumed(lambda: mix([1, 3]), mix([1, 2]))
    (tmp_path / "a").touch()
    before = D.list_files(tmp_path / "*")
    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(fl.StateError, match="list_files"):
        resumed(lambda: D.list_files(tmp_path / "*"), before)


def test_a_function_may_have_been_edited():
    before = D.range(4).map(lambda x: x)
    outcomes(before, 2)
    assert list(resumed(lambda: D.range(4).map(lambda x: -x).prefetch(1), before)) == [-2, -3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {**state, "position": 2}, "damaged"),
        (lambda state: {**state, "epoch": "1"}, "'epoch' is '1'"),
        (lambda state: {**state, "version": 2}, "version 2.*Upgrade"),
        (lambda state: {}, "'version' is missing"),
        (lambda state: None, "not None"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(change, message):
    dataset = D.range(4)
    with pytest.raises(fl.StateError, match=message):
        dataset.load_state_dict(change(dataset.state_dict()))
    assert list(dataset) == [0, 1, 2, 3]


def test_an_indexed_state_moves_between_a_dataset_and_a_loader_and_a_streams_does_not():
    indexed, stream = D.range(9).shuffle(), D.range(9).filter(bool)
    rest = list(D.range(9).shuffle())[4:]
    outcomes(indexed, 4)
    assert list(resumed(lambda: indexed.distribute("inline"), indexed)) == rest
    outcomes(stream, 4)
    with pytest.raises(fl.StateError, match="in one process"):
        resumed(lambda: stream.distribute("inline"), stream)
    loader = stream.distribute("inline")
    outcomes(loader, 4)
    with pytest.raises(fl.StateError, match="distributed run"):
        resumed(lambda: stream, loader)


@pytest.mark.parametrize(
    "then",
    [
        lambda ds: ds,
        lambda ds: ds.shuffle(8),
        lambda ds: ds.group_by_window(lambda x: x % 5, lambda _, w: w, 3),
        lambda ds: ds.distribute("inline", lanes=2),
    ],
)
def test_a_replay_that_keeps_other_records_is_raised(then):
    def build(flaky):
        return then(D.range(40).filter(lambda x: x % 7 or not flaky))

    first = build(flaky=False)
    outcomes(first, 20)
    with pytest.raises(fl.DivergenceError):
        list(resumed(lambda: build(flaky=True), first))


def test_a_state_holds_positions_and_a_restore_does_not_replay_from_the_start(dense_marks):
    calls = []

    def build():
        keyed = D.range(10**6).map(lambda x: calls.append(x) or (x, "secret")).filter(bool)
        # Record 0 has a key of its own, and so is held throughout.
        return keyed.group_by_window(lambda e: e[0] and 1 + e[0] % 3, lambda _, w: w, 4)

    dataset = build()
    iterator = iter(dataset)
    outcomes(iterator, 100_000)
    state = dataset.state_dict()
    assert "secret" not in state["detail"] and len(state["detail"]) < 10_000
    expected = outcomes(iterator, 5)
    calls.clear()
    restored = build()
    restored.load_state_dict(state)
    assert outcomes(restored, 5) == expected
    assert len(calls) < 30_000
