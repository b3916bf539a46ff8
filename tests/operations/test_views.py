"""The status as metrics and as a table, for states that a small cluster cannot reach."""

import json
import threading
import time

import pytest
from harness import wait_until
from prometheus_client.parser import text_string_to_metric_families

from feedline import status_table
from feedline.dispatcher import http, metrics, overview
from feedline.dispatcher.state import State
from feedline.dispatcher.status import status_of
from feedline.pipeline.errors import ServiceError
from feedline.transport import http_server


@pytest.fixture(scope="module")
def status(crowd):
    return status_of(crowd)


def test_health_is_that_of_the_event_loop(serve, get, monkeypatch):
    port, release = serve(lambda: status_of(State())), threading.Event()
    serve.loop.call_soon_threadsafe(release.wait)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(http_server, "LOOP_SECONDS", 0.05)
            assert [get(port, path).status for path in ("/healthz", "/metrics")] == [503, 503]
    finally:
        release.set()
    wait_until(lambda: get(port, "/healthz").status == get(port, "/metrics").status == 200)


def test_the_state_is_read_on_the_loop_and_seldom_however_often_it_is_polled(serve, get):
    readers = []
    port = serve(lambda: readers.append(threading.current_thread()) or status_of(State()))
    began = time.monotonic()
    assert {get(port, "/status.json").status for _ in range(50)} == {200}
    assert len(readers) <= 1 + (time.monotonic() - began) / http._FRESH_SECONDS
    assert set(readers) == {serve.thread}


def test_series_are_bounded_and_unique(status):
    job = {**status["jobs"][0], "consumers": []}
    long = {**job, "ops": job["ops"] * 100}
    private = [{**job, "name": None, "id": f"{number:08}"} for number in range(500)]
    text = metrics.render({**status, "jobs": [job, long, *private]}).decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert len({(s.name, *s.labels.values()) for s in samples}) == len(samples)
    assert len({s.labels["job_name"] for s in samples if s.labels}) == overview.MAX_JOBS
    assert len({s.labels["index"] for s in samples if "index" in s.labels}) <= metrics.MAX_OPS + 3
    assert "feedline_jobs 502.0" in text and "node-" not in text


def test_the_table_of_a_large_cluster_is_short_and_starts_with_what_stands_out(status, capsys):
    status_table.show(status)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 60 and "and 992 more, which --json lists" in lines
    assert [line.split()[1] for line in lines if line.startswith("rank ")][:3] == ["777", "0", "1"]
    # Two ops have the slowest one's name.
    assert ["slowest" in line for line in lines if line.startswith("map(<")] == [False, True]


def test_what_the_page_polls_has_nothing_for_each_executor_or_package(status):
    workers = [{**worker, "packages": {"numpy": "2"}} for worker in status["workers"]]
    text = json.dumps(overview.overview_of({**status, "workers": workers}))
    assert "numpy" not in text and "node-1:1" not in text and len(text) < 300_000


@pytest.mark.parametrize(
    ("changes", "executors", "headline"),
    [
        ([], 1, "No job is running"),
        ([{"consumers": []}], 1, "No job is running"),
        ([{"limit": None}], 1, "Measuring"),
        ([{"limit": None}], 0, "The job is waiting for data: no worker has joined"),
        ([{"limit": "trainer"}, {"limit": None}], 1, "No job is waiting for data"),
        ([{"limit": "trainer"}, {"limit": "lanes"}], 1, "1 of 2 jobs is waiting for data"),
        ([{}, {"error": "Out of step."}], 1, "1 of 2 jobs has failed"),
    ],
)
def test_the_headline_is_the_worst_news(status, changes, executors, headline):
    jobs = [{**status["jobs"][0], **change} for change in changes]
    found = overview.overview_of({**status, "jobs": jobs, "executors": executors})
    assert found["headline"] == headline


def test_watch_goes_on_through_an_outage(status, capsys):
    status_table.watch([ServiceError("It is [gone]."), status])
    output = capsys.readouterr().out
    assert output.index("It is [gone].") < output.index("The job is waiting for data.")
