"""The status as people read it: what the table and the page both show, worst first and bounded."""

import math
import statistics
from typing import Any

from feedline.dispatcher.outlook import counted
from feedline.transport.addresses import host_name

MAX_JOBS = 100
MAX_ROWS = 2000
"""Of workers, and of one job's consumers."""

_STANDS_OUT = 0.05
_STATES = {None: "measuring", "trainer": "fed"}
_ORDER = ("failed", "waiting", "fed", "measuring", "idle")


def overview_of(status: dict[str, Any]) -> dict[str, Any]:
    workers, executors, wanted = status["workers"], status["executors"], status["wanted_executors"]
    jobs = sorted(
        status["jobs"],
        key=lambda job: (_ORDER.index(_state(job, executors)), -(job["wanted_executors"] or 0)),
    )
    states = [_state(job, executors) for job in jobs]
    return {
        "headline": _headline(states, executors),
        "state": states[0] if states else "idle",
        "executors": executors,
        "wanted_executors": wanted,
        # Of the present workers' average size.
        "wanted_workers": math.ceil(wanted * len(workers) / executors) if executors else None,
        "job_count": len(jobs),
        "consumer_count": sum(len(job["consumers"]) for job in jobs),
        "worker_count": len(workers),
        "bytes_per_second": sum(job["bytes_per_second"] for job in jobs),
        "jobs": [_job(job, state) for job, state in zip(jobs[:MAX_JOBS], states)],
        "workers": list(map(_worker, workers[:MAX_ROWS])),
    }


def name_of(job: dict[str, Any]) -> str:
    return str(job["name"] or f"private-{job['id'][:8]}")


def _state(job: dict[str, Any], executors: int) -> str:
    if job["error"]:
        return "failed"
    if not job["consumers"]:
        return "idle"
    return _STATES.get(job["limit"], "waiting") if executors else "waiting"


def _headline(states: list[str], executors: int) -> str:
    def some(state: str, one: str, many: str) -> str:
        count = states.count(state)
        subject = f"{count} of {len(states)} jobs" if len(states) > 1 else "The job"
        return f"{subject} {one if count == 1 else many}"

    if "failed" in states:
        return some("failed", "has failed", "have failed")
    if "waiting" in states:
        waiting = some("waiting", "is waiting for data", "are waiting for data")
        return waiting if executors else f"{waiting}: no worker has joined"
    if "fed" in states:
        return "No job is waiting for data"
    return "Measuring" if "measuring" in states else "No job is running"


def _job(job: dict[str, Any], state: str) -> dict[str, Any]:
    # Those that stand out come first. The rest keep their order from one second to the next.
    usual = statistics.median([c["wait_share"] for c in job["consumers"]] or [0]) + _STANDS_OUT
    consumers = sorted(
        job["consumers"], key=lambda c: (c["connected"], -max(c["wait_share"], usual), c["index"])
    )
    # Two ops may have one name.
    named = (op for op in job["ops"] if op["name"] == job["slowest_op"])
    slowest = max(named, key=lambda op: op["share"], default=None)
    places = [(c["epoch"], c["position"]) for c in consumers if c["epoch"] is not None]
    facts = [
        job["mode"],
        counted(job["lanes"], "lane") if job["lanes"] else "indexed",
        counted(len(consumers), "consumer"),
        *(["epoch {}, position {:,}".format(*max(places))] if places else []),
        *(
            f"{job[key]:,} {key.replace('_', ' ')}"
            for key in ("cache_hits", "dropped", "handed_back")
            if job[key]
        ),
    ]
    kept = ("id", "executors", "wanted_executors", "slowest_op", "bytes_per_second")
    return {
        **{key: job[key] for key in (*kept, "elements_per_second", "wait_share")},
        "name": name_of(job),
        "state": state,
        "facts": facts,
        "advice": job["error"] or job["advice"],
        "ops": [{**op, "slowest": op is slowest} for op in job["ops"]],
        "consumer_count": len(consumers),
        "consumers": [_consumer(each, job["mode"]) for each in consumers[:MAX_ROWS]],
    }


def _consumer(consumer: dict[str, Any], mode: str) -> dict[str, Any]:
    ranked = mode == "ranks" or consumer["count"] > 1
    names = [consumer["trainer_id"], ranked and f"rank {consumer['index']}"]
    kept = ("connected", "epoch", "position", "elements_per_second", "wait_share")
    return {
        **{key: consumer[key] for key in kept},
        "name": ", ".join(filter(None, names)) or consumer["id"][:8],
        "host": host_name(consumer["host"]),
    }


def _worker(worker: dict[str, Any]) -> dict[str, Any]:
    return {
        **{key: worker[key] for key in ("id", "python", "tags")},
        "host": host_name(worker["host"]),
        "executors": len(worker["executors"]),
    }
