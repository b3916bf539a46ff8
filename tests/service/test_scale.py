"""Which connections a loader makes in a large cluster, and that it leaves none behind."""

import contextlib
import gc
import os
import resource

import numpy as np
import psutil
import pytest
from harness import Cluster, outcomes, ranks, wait_until
from probes import in_step_order, stream

import feedline as fl
from feedline import Dataset as D
from feedline.client import roster

SMALL_READS = {"max_buffer_bytes": 50_000}
EXECUTORS = 5
ONE_OF_MANY = {
    "consumer_index": 0,
    "num_consumers": EXECUTORS,
    "last_step": "drop",
    "lanes": 1,
    "target_workers": "any",
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its processes start with a soft limit on descriptors that is below the hard one."""
    with Cluster(tmp_path_factory.mktemp("large")) as cluster:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1] - 1, limits[1]))
        try:
            cluster.start(processes=EXECUTORS)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        yield cluster


@pytest.fixture
def few(monkeypatch):
    """Makes five executors a large cluster."""
    monkeypatch.setattr(roster, "FEW", 1)
    monkeypatch.setattr(roster, "_OVERLAP", 1)


def connections(cluster):
    """How many this process has to each executor."""
    ports = [c.raddr.port for c in psutil.Process().net_connections("tcp") if c.raddr]
    return [ports.count(int(e["address"].rpartition(":")[2])) for e in cluster.executors()]


def whole(cluster):
    wait_until(lambda: len(cluster.executors()) == EXECUTORS and not any(connections(cluster)))


def test_servers_raise_their_limit_on_descriptors(large):
    for pid in [large.dispatcher.pid, *(each["pid"] for each in large.executors())]:
        soft, hard = psutil.Process(pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard


def test_ranks_divide_the_executors_and_one_consumer_uses_all(large, few, job):
    whole(large)
    with D.range(10**6).map(lambda _: os.getpid()).distribute(large.address, **SMALL_READS) as one:
        iterator, seen = iter(one), set()
        wait_until(lambda: seen.update(outcomes(iterator, 500)) or len(seen) == EXECUTORS)
    whole(large)
    options = {"job_name": job, "target_workers": "any"}
    loaders = ranks(D.range(1000), large.address, 2 * EXECUTORS, **options)
    assert in_step_order(loaders) == list(range(1000))
    assert connections(large) == [2] * EXECUTORS
    assert {loader.stats()["executors"] for loader in loaders} == {1}
    for loader in loaders:
        loader.close()


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@pytest.mark.parametrize("form", [lambda ds: ds, stream], ids=["indexed", "stream"])
def test_a_loader_whose_one_executor_dies_needs_no_news_to_go_on(large, few, form):
    whole(large)
    dataset = form(D.range(20_000)).map(lambda i: (i, os.getpid()))
    with dataset.distribute(large.address, **ONE_OF_MANY, **SMALL_READS) as loader:
        iterator = iter(loader)
        found = outcomes(iterator, 100)
        (used,) = {psutil.Process(pid) for _, pid in found}
        wait_until(lambda: sum(connections(large)) == 1 + (form is stream))
        with frozen(used.parent()):
            used.kill()
            found += outcomes(iterator)
    assert [i for i, _ in found] == list(range(0, 20_000, EXECUTORS)) and found[-1][1] != used.pid
    wait_until(lambda: used.pid not in [each["pid"] for each in large.executors()])


@pytest.mark.parametrize("form", [lambda ds: ds, stream], ids=["indexed", "stream"])
def test_a_refusal_is_final_only_once_every_executor_has_refused(large, few, form):
    class Picky:
        def __init__(self, pid):
            self.pid = pid

        def __call__(self, x):
            return x

        def __setstate__(self, state):
            assert state["pid"] == os.getpid(), "not here"

    whole(large)

    def read(pid):
        dataset = form(D.range(10).map(Picky(pid)))
        with dataset.distribute(large.address, **ONE_OF_MANY) as loader:
            return list(loader)

    for executor in large.executors()[:2]:
        assert read(executor["pid"]) == [0, 5]
    with pytest.raises(fl.ServiceError, match="not here"):
        read(0)


def descriptors():
    """Those of sockets and shared memory."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((os.readlink(f"/proc/self/fd/{number}"), os.stat(int(number)).st_ino))
    return {each for each in found if each[0].startswith(("socket", "/memfd"))}


@pytest.fixture
def no_collector(small_address):
    """Fails unless the test leaves no new descriptor, without help from the cycle collector."""
    with D.range(1).distribute(small_address) as first:  # gRPC has a few of its own while in use.
        list(first)
        gc.disable()
        try:
            before = descriptors()
            yield
            wait_until(lambda: descriptors() <= before, 20)
        finally:
            gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("carrier", ["shm", "grpc", "tcp"])
def test_a_closed_loader_keeps_no_descriptor(small_address, job, carrier):
    dataset = D.range(10**6).map(lambda i: np.full(20_000, i))
    for form, options in [(dataset, {}), (stream(dataset), {"job_name": job})]:
        with form.distribute(small_address, data_transfer_protocol=carrier, **options) as loader:
            assert outcomes(loader.map(len), 50) == [20_000] * 50


@pytest.mark.usefixtures("no_collector")
def test_nor_does_one_that_was_refused(small_address, job):
    with D.range(3).distribute(small_address, job_name=job) as loader:
        next(iter(loader))
        with pytest.raises(fl.ServiceError, match="another pipeline"):
            next(iter(D.range(4).distribute(small_address, job_name=job)))


@pytest.mark.usefixtures("no_collector")
def test_nor_does_one_that_was_dropped(small_address, job):
    for dataset, options in [(D.range(10**6), {}), (stream(D.range(99)), {"job_name": job})]:
        assert len(outcomes(dataset.distribute(small_address, **options).map(abs), 50)) == 50
