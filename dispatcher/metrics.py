"""The status as Prometheus metrics. No series is for one worker or consumer, so they stay few."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from feedline.dispatcher.overview import MAX_JOBS, name_of

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_OPS = 64
_LIMITS = ("trainer", "executors", "lanes", "transport", "loader")

_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_JOB: list[tuple[_Family, str, str]] = [
    (CounterMetricFamily, "elements", "Elements handed to consumers."),
    (CounterMetricFamily, "bytes", "Bytes handed to consumers."),
    (CounterMetricFamily, "wait_seconds", "Time that consumers have waited for data, summed."),
    (CounterMetricFamily, "cache_hits", "Elements served without computing them again."),
    (CounterMetricFamily, "dropped", "Records that ignore_errors has dropped."),
    (GaugeMetricFamily, "wait_share", "Share of its time that the worst consumer waits, lately."),
    (GaugeMetricFamily, "executors", "Executors that the job may use."),
    (GaugeMetricFamily, "wanted_executors", "Executors that would end the job's waiting."),
]
_OP: list[tuple[_Family, str, str]] = [
    (CounterMetricFamily, "elements", "Elements that the op has produced."),
    (CounterMetricFamily, "seconds", "The op's own time, without its inputs'."),
    (GaugeMetricFamily, "share", "The op's share of the pipeline's recent time."),
]


def render(status: dict[str, Any]) -> bytes:
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        everything = self._status["jobs"]
        # A name that has started afresh stands for its latest job.
        jobs = list({name_of(job): job for job in everything}.items())[:MAX_JOBS]
        yield from _cluster(self._status)
        for kind, key, meaning in _JOB:
            # Prometheus puts a label of its own, called job, on whatever it scrapes.
            family = kind(f"feedline_job_{key}", meaning, labels=["job_name"])
            for name, job in jobs:
                if job[key] is not None:
                    family.add_metric([name], job[key])
            yield family
        yield from _conditions(jobs)
        for kind, key, meaning in _OP:
            family = kind(f"feedline_op_{key}", meaning, labels=["job_name", "index", "op"])
            for name, job in jobs:
                for index, op in _heaviest(job["ops"]):
                    family.add_metric([name, str(index), op["name"]], op[key])
            yield family


def _cluster(status: dict[str, Any]) -> Iterator[Metric]:
    jobs = status["jobs"]
    for name, meaning, value in [
        ("workers", "Workers that have joined.", len(status["workers"])),
        ("executors", "Executors of those workers.", status["executors"]),
        ("wanted_executors", "Executors that all jobs together need.", status["wanted_executors"]),
        ("jobs", "Jobs.", len(jobs)),
        ("consumers", "Consumers of all jobs.", sum(len(job["consumers"]) for job in jobs)),
        (
            "wait_share",
            "Share of its time that the worst consumer of any job waits, lately.",
            max((job["wait_share"] for job in jobs), default=0),
        ),
    ]:
        yield GaugeMetricFamily(f"feedline_{name}", meaning, value)


def _conditions(jobs: list[tuple[str, dict[str, Any]]]) -> list[Metric]:
    consumers = GaugeMetricFamily("feedline_job_consumers", "Consumers.", labels=["job_name"])
    failed = GaugeMetricFamily("feedline_job_failed", "1 if it has an error.", labels=["job_name"])
    limits = GaugeMetricFamily(
        "feedline_job_limit", "1 for what limits the job's rate.", labels=["job_name", "limit"]
    )
    for name, job in jobs:
        consumers.add_metric([name], len(job["consumers"]))
        failed.add_metric([name], bool(job["error"]))
        for limit in _LIMITS:
            limits.add_metric([name, limit], job["limit"] == limit)
    return [consumers, failed, limits]


def _heaviest(ops: list[dict[str, Any]]) -> list[tuple[int, dict[str, Any]]]:
    return sorted(enumerate(ops), key=lambda pair: -pair[1]["seconds"])[:MAX_OPS]
