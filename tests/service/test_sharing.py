"""The first-come queue, and trainers that each read all of a job."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import outcomes, plain, wait_until
from probes import Tally, in_step_order, stream

import feedline as fl
from feedline import Dataset as D
from feedline import status

forms = pytest.mark.parametrize(
    "form",
    [lambda ds: ds, lambda ds: stream(ds).batch(3).unbatch()],
    ids=["indexed", "stream"],
)


def job_status(address, name):
    return next((job for job in status.fetch(address, 30)["jobs"] if job["name"] == name), None)


@forms
def test_a_queue_gives_each_element_once_in_each_iteration(address, job, form):
    loaders = [form(D.range(1000).shuffle()).distribute(address, job_name=job) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        passes = list(threads.map(lambda loader: [list(loader), list(loader)], loaders))
    for iteration in range(2):
        assert sorted(x for each in passes for x in each[iteration]) == list(range(1000))
    for loader in loaders:
        loader.close()


@forms
@pytest.mark.parametrize("inline", [False, True])
def test_consumers_join_and_leave_a_queue(address, job, form, inline):
    def consumer():
        return form(D.range(2000)).distribute("inline" if inline else address, job_name=job)

    with consumer() as stayer:
        staying = iter(stayer)
        seen = outcomes(staying, 10)
        for count in (1, 77, 300):
            with consumer() as visitor:
                visiting = iter(visitor.map(int).prefetch(5))
                seen += outcomes(visiting, count)
            assert outcomes(visiting, 1) == [("failed", "The loader is closed.")]
        assert sorted(seen + list(staying)) == list(range(2000))


def test_a_queue_pass_never_waits_for_another_and_what_is_left_shows(address, job):
    with D.range(1000).distribute(address, job_name=job) as quick:
        with D.range(1000).distribute(address, job_name=job) as stalled:
            stalling = iter(stalled)
            next(stalling)
            rest = list(quick)
        assert 900 < len(rest) < 999
    assert job_status(address, job)["handed_back"] == 999 - len(rest)
    with D.range(1000).distribute(address, job_name=job) as again:
        assert len(list(again)) == 1000


def test_a_queue_has_no_state(address, job):
    with D.range(9).distribute(address, job_name=job) as loader:
        for steps in (0, 2):
            outcomes(loader, steps)
            with pytest.raises(fl.StateError, match="first-come queue has no exact state"):
                loader.state_dict()


@forms
@pytest.mark.parametrize(("which", "most"), [("small_address", 900), ("address", 1500)])
def test_trainers_read_the_whole_job_computed_once(request, job, tmp_path, form, which, most):
    """Among several executors, a task that is moved off a slow one computes some elements again."""
    address, tally = request.getfixturevalue(which), Tally(tmp_path)
    dataset = form(D.range(900).shuffle().map(tally))
    loaders = [dataset.distribute(address, job_name=job, trainer_id=name) for name in "abc"]
    found = plain(in_step_order(loaders))
    assert 900 <= len(tally.calls()) <= most
    assert found[0::3] == found[1::3] == found[2::3] == plain(list(dataset.distribute("inline")))
    assert sum(loader.stats()["hit_rate"] for loader in loaders) >= 2.99 - most / 900
    for loader in loaders:
        loader.close()


@pytest.mark.parametrize("form", [lambda ds: ds, stream], ids=["indexed", "stream"])
def test_a_trainer_just_behind_the_cache_costs_at_most_twice_the_work(cluster, tmp_path, form):
    cluster.start_dispatcher(wait=False)
    cluster.start_worker("--cache-bytes", 10**6)
    tally = Tally(tmp_path)
    dataset = form(D.range(1500).map(tally)).map(lambda i: np.full(1250, i))
    options = {
        "job_name": "sweep",
        "lanes": 1,
        "max_outstanding_requests": 2,
        "max_buffer_bytes": 10**5,
    }
    with (
        dataset.distribute(cluster.address, trainer_id="ahead", **options) as ahead,
        dataset.distribute(cluster.address, trainer_id="behind", **options) as behind,
    ):
        iterators = [iter(ahead), iter(behind)]
        outcomes(iterators[0], 200)
        found = [int(array[0]) for array in in_step_order(iterators)]
    assert found[1:2600:2] + found[2600:] == list(range(1500))
    assert 1500 < len(tally.calls()) <= 3000


@pytest.mark.parametrize("form", [lambda ds: ds, stream], ids=["indexed", "stream"])
def test_a_live_trainer_begins_where_the_others_are(address, job, form):
    dataset = form(D.range(500).shuffle())
    with dataset.distribute(address, job_name=job, trainer_id="first") as first:
        list(first)
        iterator = iter(first)
        outcomes(iterator, 123)
        wait_until(lambda: job_status(address, job)["consumers"][0]["position"] == 123)
        with dataset.distribute(address, job_name=job, trainer_id="late", start="live") as late:
            assert list(late) == list(iterator)
            assert list(late) == list(first) and late.epoch == 3
