"""What holds a job back, and how many executors would end its trainers' waiting."""

import math
from collections.abc import Collection, Sequence

from feedline.dispatcher.records import Job
from feedline.protos.usage_pb2 import Outlook, Usage

WAITING = 0.05
"""A smaller share of a trainer's time counts as not waiting."""
MAX_WANTED = 100_000
_HEADROOM = 1.05
_BUSY = 0.6
"""Executors that work less than this share of the time are not what a trainer waits for."""


def assess(jobs: Collection[Job]) -> None:
    usages = [[each.usage for each in job.consumers.values() if each.connections] for job in jobs]
    loads = list(map(load_of, usages))
    busy = sum(loads)
    for job, used, load in zip(jobs, usages, loads):
        job.outlook = outlook(used, None if job.indexed else job.lanes, job.executors, busy - load)


def load_of(usages: Sequence[Usage]) -> float:
    """How many executors these consumers keep busy."""
    return sum(sum(usage.loads) for usage in usages)


def outlook(usages: Sequence[Usage], lanes: int | None, executors: int, others: float) -> Outlook:
    """For a job that may use `executors`, of which other jobs keep `others` busy."""
    if not usages:
        return Outlook(advice="No trainer is connected.")
    if not executors:
        advice = "No executor can run this job. Start a worker that it may use."
        return Outlook(wanted_executors=1, limit="executors", advice=advice)
    known = [usage for usage in usages if usage.loads]
    if not known:
        return Outlook(advice="Not known yet: no trainer has had enough elements.")
    load = load_of(known)
    # Ranks wait for each other, so the one that waits most for data sets the pace of all.
    waiting = max(usage.wait_share for usage in known)
    starved = max(usage.starved_share for usage in known)
    waits = f"A trainer waits {waiting:.0%} of the time"
    # A trainer that never waited would read this much faster.
    needed = min(_HEADROOM * load / max(1 - starved, 1e-9), MAX_WANTED)
    wanted = _executors_for(needed, lanes)
    if waiting < WAITING:
        wanted = min(wanted, executors)
        limit, advice = "trainer", f"No trainer waits for data. {counted(wanted)} would do."
    elif starved < max(WAITING, waiting / 4):
        wanted, limit = min(wanted, executors), "loader"
        advice = (
            f"{waits}, on work in its own process. Move ops before distribute, and batch there."
        )
    elif lanes and lanes <= executors and load >= _BUSY * lanes:
        wanted, limit = lanes, "lanes"
        advice = (
            f"{waits}, and more workers will not help: the job has {counted(lanes, 'lane')} and "
            f"needs {math.ceil(needed)}. dataset.explain() says why."
        )
    elif load + others < _BUSY * min(executors, lanes or executors):
        wanted, limit = min(executors, _executors_for(load / _BUSY, lanes)), "transport"
        advice = (
            f"{waits} while executors are idle. Look at the network, the carrier and "
            "max_buffer_bytes."
        )
    elif wanted <= executors and others > WAITING * executors:
        limit = "executors"
        advice = f"{waits}, while other jobs keep executors busy. It needs {wanted} for itself."
    else:
        limit, advice = "executors", f"{waits}. {counted(wanted)} would end that"
        if lanes and needed > lanes:
            advice = f"{waits}. Its {counted(lanes, 'lane')} can use {counted(wanted)}"
        shared = ", shared with other jobs" * (others > WAITING * executors)
        advice += f"; it has {executors}{shared}."
    return Outlook(wanted_executors=wanted, limit=limit, advice=advice)


def _executors_for(load: float, lanes: int | None) -> int:
    """Lanes are read in turn, so the executor with the most of them sets the pace."""
    if lanes is None or load <= 1:
        return max(1, math.ceil(load))
    return math.ceil(lanes / max(1, math.floor(lanes / load)))


def counted(number: int, noun: str = "executor") -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
