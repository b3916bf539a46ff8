import pytest
from harness import outcomes, plain
from strategies import fails_on_multiples

import feedline as fl
from feedline import Dataset as D


def raising(error):
    def fail(_):
        raise error

    return fail


def test_order_is_kept_and_drops_are_counted_and_reported(caplog):
    errors = []
    ds = D.range(10).map(fails_on_multiples(3)).ignore_errors(on_error=errors.append)
    assert list(ds) == [1, 2, 4, 5, 7, 8]
    assert ds.stats()["dropped"] == 4
    assert list(map(str, errors)) == ["bad 0", "bad 3", "bad 6", "bad 9"]
    assert "record 3 of range" in caplog.text


def test_warnings_do_not_flood(caplog):
    list(D.range(20_000).map(fails_on_multiples(2)).ignore_errors())
    assert 0 < len(caplog.records) < 30


def test_only_the_named_types_are_dropped():
    ds = D.from_sequence(["1", "x", None]).map(int).ignore_errors(ValueError)
    assert [x if x == 1 else x[0] for x in outcomes(ds)] == [1, "failed"]


def test_a_failure_in_a_zip_drops_its_tuple_and_the_rest_stay_aligned():
    ds = D.zip(D.range(7), D.range(7).map(fails_on_multiples(3))).ignore_errors()
    assert list(ds) == [(1, 1), (2, 2), (4, 4), (5, 5)]


def test_a_generator_that_fails_midway_gives_its_good_records():
    def lines(name):
        yield f"{name}1"
        if name == "b":
            raise OSError("cut off")
        yield f"{name}2"

    assert list(D.from_sequence("abc").flat_map(lines).ignore_errors()) == [
        "a1",
        "a2",
        "b1",
        "c1",
        "c2",
    ]
    assert list(D.from_generator(lambda: lines("b")).ignore_errors()) == ["b1"]


def test_an_input_that_always_fails_raises_instead_of_spinning():
    broken = D.range(5).map(raising(OSError("no disk")))
    with pytest.raises(OSError, match="no disk") as caught:
        next(iter(broken.repeat().ignore_errors(log_warning=False)))
    assert "more than 1000 elements in a row" in caught.value.__notes__[-1]
    for ds in (
        broken.ignore_errors(),
        broken.ignore_errors().repeat(),
        broken.ignore_errors().ignore_errors(),
    ):
        with pytest.raises(RuntimeError, match=r"(?s)dropped all 5 .*no disk"):
            next(iter(ds))


@pytest.mark.parametrize("error", [KeyboardInterrupt, fl.ServiceError])
def test_interrupts_and_service_errors_are_never_swallowed(error):
    with pytest.raises(error):
        list(D.range(3).map(raising(error())).ignore_errors(BaseException))


def test_it_works_after_skip_repeat_batch_and_distribute():
    ds = D.range(1, 7).map(fails_on_multiples(3))
    assert list(ds.skip(3).ignore_errors()) == [4, 5]
    assert list(ds.repeat(2).ignore_errors()) == [1, 2, 4, 5] * 2
    assert plain(list(ds.batch(2).ignore_errors())) == [[1, 2]]
    assert list(ds.distribute("inline").ignore_errors()) == [1, 2, 4, 5]
