"""The state as `feedline status` shows it. It holds no code, data or secrets."""

from typing import Any

from feedline.dispatcher import claims
from feedline.dispatcher.records import Consumer, Job
from feedline.dispatcher.state import State
from feedline.transport import usage


def status_of(state: State) -> dict[str, Any]:
    executors = state.roster.executors
    return {
        "executors": executors,
        "wanted_executors": _wanted(state, executors),
        "workers": [
            {
                "id": report.id,
                "host": report.host,
                "pid": report.pid,
                "python": report.python,
                "packages": dict(report.packages),
                "tags": list(report.tags),
                "executors": [
                    {"id": each.id, "address": each.address, "pid": each.pid}
                    for each in report.executors
                ],
            }
            for report in state.roster.workers.values()
        ],
        "jobs": list(map(_job, state.jobs.values())),
        "datasets": [{"id": each.id, "registered": each.kept} for each in state.datasets.values()],
    }


def _wanted(state: State, executors: int) -> int:
    """While any job's need is unknown, an autoscaler should take nothing away."""
    read = (job for job in state.jobs.values() if job.consumers)
    wanted = [job.outlook.wanted_executors for job in read]
    return sum(wanted) if all(wanted) else max(sum(wanted), executors, 1)


def _job(job: Job) -> dict[str, Any]:
    spans = (span for queue in job.queues.values() for span in claims.waiting(queue))
    used = usage.combined([job.departed, *(each.usage for each in job.consumers.values())])
    return {
        "id": job.id,
        "name": job.name or None,
        "mode": job.mode,
        "lanes": None if job.indexed else job.lanes,
        "tasks": job.tasks,
        "consumers": list(map(_consumer, job.consumers.values())),
        "handed_back": sum(stop - start for start, stop in spans),
        "error": job.error or None,
        "executors": job.executors,
        **usage.figures(used),
        **usage.diagnosis(used, job.outlook),
    }


def _consumer(consumer: Consumer) -> dict[str, Any]:
    latest = consumer.passes[-1] if consumer.passes else None
    return {
        "id": consumer.id,
        "host": consumer.host,
        "index": consumer.index,
        "count": consumer.count,
        "trainer_id": consumer.trainer or None,
        "connected": consumer.connections > 0,
        "iterations": consumer.iterations,
        "epoch": latest and latest.epoch,
        "position": latest and latest.position,
        **usage.figures(consumer.usage),
    }
