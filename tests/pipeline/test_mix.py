import json
import logging
from collections import Counter

import numpy as np
import pytest
from harness import outcomes

from feedline import Dataset as D

forms = pytest.mark.parametrize(
    "form", [lambda ds: ds, lambda ds: ds.filter(lambda _: True)], ids=["indexed", "stream"]
)


def letters(*texts):
    return [D.from_sequence(text) for text in texts]


@forms
@pytest.mark.parametrize("choice", [2, -1, 1.0, "0", None, True])
def test_a_bad_choice_is_named_at_its_position(form, choice):
    selector = D.from_sequence([0, choice, 1])
    iterator = iter(D.choose_from_datasets(list(map(form, letters("a", "b"))), selector))
    assert next(iterator) == "a"
    with pytest.raises((TypeError, ValueError), match=f"choice.* {choice!r}") as caught:
        next(iterator)
    assert "choose_from_datasets" in caught.value.__notes__[0]
    assert list(iterator) == ["b"]


@forms
def test_a_finite_selector_ends_the_mix(form):
    inputs = [form(ds.repeat()) for ds in letters("a", "b")]
    assert list(D.choose_from_datasets(inputs, D.from_tensor_slices(np.array([1, 0, 1])))) == list(
        "bab"
    )


@forms
def test_an_exhausted_input_stops_or_is_skipped_quietly(form, caplog):
    inputs, selector = list(map(form, letters("a", "xyz"))), D.range(2).repeat()
    with caplog.at_level(logging.DEBUG):
        assert list(D.choose_from_datasets(inputs, selector)) == list("ax")
        assert list(D.choose_from_datasets(inputs, selector, False)) == list("axyz")
    assert not caplog.records


def test_choosing_only_ended_inputs_raises_instead_of_spinning():
    mix = D.choose_from_datasets(letters("a", "b"), D.range(1).repeat(), False)
    first, (_, message) = outcomes(mix)
    assert first == "a" and "only datasets that have ended" in message


@forms
def test_restoring_after_one_input_has_ended_still_ends(form):
    def build():
        return D.sample_from_datasets([form(D.range(2)), form(D.range(10, 40))])

    expected, iterator = list(build()), iter(build())
    assert {0, 1} <= set(outcomes(iterator, 25))
    restored = build()
    restored.load_state_dict(json.loads(json.dumps(iterator.state_dict())))
    assert list(restored) == expected[25:]


def test_a_weight_of_zero_never_reads_its_input():
    reads = []
    unread = D.from_generator(lambda: reads.append(1) or [9])
    assert list(D.sample_from_datasets([unread, D.range(3)], [0, 1])) == [0, 1, 2]
    assert not reads


@forms
def test_a_tiny_weight_finishes_once_the_other_input_is_dry(form):
    mix = D.sample_from_datasets([form(D.range(100)), form(D.range(100, 200))], [1, 1e-9])
    assert list(mix) == list(range(200))


@pytest.mark.parametrize(
    "weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")], "ab"]
)
def test_bad_weights_are_refused(weights):
    with pytest.raises((ValueError, TypeError), match=r"sample_from_datasets.*weights"):
        D.sample_from_datasets(letters("a", "b"), weights)


@forms
@pytest.mark.parametrize("seed", range(3))
def test_draws_pass_chi_squared_tests(form, seed):
    weights = {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05}
    inputs = [form(ds.repeat()) for ds in letters(*weights)]
    draws = list(D.sample_from_datasets(inputs, list(weights.values()), seed).take(5000))

    def statistic(counts, expected):
        return sum((counts[key] - e) ** 2 / e for key, e in expected.items())

    # The limits are the 0.999 quantiles for 3 and 15 degrees of freedom.
    assert statistic(Counter(draws), {k: 5000 * w for k, w in weights.items()}) < 16.27
    pairs = {(a, b): 2500 * p * q for a, p in weights.items() for b, q in weights.items()}
    assert statistic(Counter(zip(draws[::2], draws[1::2])), pairs) < 37.7


@pytest.mark.parametrize(
    "build",
    [
        lambda inputs: D.sample_from_datasets(inputs, [5, 3, 1]),
        lambda inputs: D.choose_from_datasets(inputs, D.range(3).repeat(50_000).shuffle(), False),
    ],
)
def test_an_indexed_mix_is_the_same_from_any_position(build):
    mix = build([D.range(3000), D.range(10**5, 10**5 + 40_000), D.range(-9000, 0)])
    assert mix._op.indexed
    expected = list(mix)
    assert len(expected) == 52_000
    assert list(mix.shard(997, 5)) == expected[5::997]
    assert list(mix.skip(51_000)) == expected[51_000:]
    places = list(D.range(52_000).shuffle(seed=1).take(300))
    assert list(mix.shuffle(seed=1).take(300)) == [expected[i] for i in places]


def test_a_weighted_mix_needs_no_scan_to_reach_any_depth():
    mix = D.sample_from_datasets([D.range(10**15), D.range(-(10**11), 0)], [3, 1])
    assert list(mix.skip(10**13).take(2)) == [10**13 - 10**11, 10**13 - 10**11 + 1]
