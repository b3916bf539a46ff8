"""What being fed costs a trainer that is busy in pure Python, and so holds the GIL.

The trainer and all its threads have one core and the cluster has another, so that executors do not
count as the loader's cost. Short windows with and without data alternate, so that a slow spell of
the machine falls on both. The time lost is steady. The work lost also shows the caches that the
loader cools, but on a shared machine it swings by ten points.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import psutil

from measure import MB
from systems import feedline
from workload import Figures, Row, Target, Workload

BYTES_PER_SECOND = 500 * MB
WINDOW_SECONDS = 0.4
PAIRS = 10
LOST = "time lost %"
WORK_LOST = "work lost %"
FED = "fed MB/s"


@cache
def ready_made(size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


def produce(size: int, index: int) -> np.ndarray:
    return ready_made(size)[:]  # A new object, so that it cannot travel once for many elements.


def pin(core: int) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, [core])


def train(fetch: Callable[[], object], step_seconds: float) -> tuple[float, float, float]:
    """Fetches on a fixed schedule, and computes in between.

    Gives the share of the time in which it was computing, and its work and steps a second.
    """
    work, steps, start = 0, round(WINDOW_SECONDS / step_seconds), time.perf_counter()
    computing = 0.0
    for step in range(1, steps + 1):
        fetch()
        began = time.thread_time()
        while time.perf_counter() < start + step * step_seconds:
            for _ in range(200):
                work += 1
        computing += time.thread_time() - began
    seconds = time.perf_counter() - start
    return computing / seconds, work / seconds, steps / seconds


def fed(size: int, protocol: str) -> Figures:
    trainer_core, cluster_core, *_ = sorted(os.sched_getaffinity(0))
    pin(cluster_core)
    dataset = feedline.pipeline(partial(produce, size))
    with feedline.loader(dataset, data_transfer_protocol=protocol) as loader:
        pin(trainer_core)
        window = partial(train, step_seconds=size / BYTES_PER_SECOND)
        fetch, pairs = iter(loader).__next__, []
        for _ in range(PAIRS + 1):
            # What was read ahead would hide a loader that falls behind, so the first one is spent.
            window(fetch)
            window(fetch)
            share, work, steps = window(fetch)
            time.sleep(WINDOW_SECONDS)  # The loader catches up, and is then idle.
            idle_share, idle_work, _ = window(int)
            lost = 100 * (1 - share / idle_share), 100 * (1 - work / idle_work)
            pairs.append((*lost, steps * size / MB))
    return dict(zip((LOST, WORK_LOST, FED), map(statistics.median, zip(*pairs[1:]))))


def costs(row: str, at_most: float | None = None) -> Target:
    return Target(f"{row}, {LOST}", lambda m: m[f"feedline {row}"][LOST], at_most=at_most)


SIZES = {"9.6 MB": 9_600_000, "1 MB": 1_000_000}
WORKLOADS = [
    Workload(
        "busy-trainer",
        "a trainer that computes in pure Python while it is fed 500 MB/s",
        rows=[
            Row("feedline", partial(fed, size, protocol), f"{protocol}, {name}")
            for protocol in ("shm", "grpc")
            for name, size in SIZES.items()
        ],
        targets=[*(costs(f"shm, {name}", 5) for name in SIZES), costs("grpc, 9.6 MB")],
    )
]
