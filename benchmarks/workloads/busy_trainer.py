"""What being fed costs a trainer that is busy in pure Python, and so holds the GIL.

The trainer and all its threads have one core and the cluster has another, so that executors do not
count as the loader's cost. Short windows with and without data alternate, so that a slow spell of
the machine falls on both.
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
LOST = "work lost %"
FED = "fed MB/s"


@cache
def ready_made(size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


def produce(size: int, index: int) -> np.ndarray:
    return ready_made(size)[:]  # A new object, so that it cannot travel once for many elements.


def pin(core: int) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, [core])


def train(fetch: Callable[[], object], step_seconds: float) -> tuple[float, float]:
    """Fetches on a fixed schedule, and computes in between. Gives work and steps a second."""
    work, steps, start = 0, round(WINDOW_SECONDS / step_seconds), time.perf_counter()
    for step in range(1, steps + 1):
        fetch()
        while time.perf_counter() < start + step * step_seconds:
            for _ in range(200):
                work += 1
    seconds = time.perf_counter() - start
    return work / seconds, steps / seconds


def fed(size: int, protocol: str) -> Figures:
    trainer_core, cluster_core, *_ = sorted(os.sched_getaffinity(0))
    pin(cluster_core)
    dataset = feedline.pipeline(partial(produce, size))
    with feedline.loader(dataset, data_transfer_protocol=protocol) as loader:
        pin(trainer_core)
        window = partial(train, step_seconds=size / BYTES_PER_SECOND)
        fetch, lost, rates = iter(loader).__next__, [], []
        for _ in range(PAIRS + 1):
            # What was read ahead would hide a loader that falls behind, so the first one is spent.
            window(fetch)
            window(fetch)
            work, steps = window(fetch)
            time.sleep(WINDOW_SECONDS)  # The loader catches up, and is then idle.
            lost.append(100 * (1 - work / window(int)[0]))
            rates.append(steps * size / MB)
    return {LOST: statistics.median(lost[1:]), FED: statistics.median(rates[1:])}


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
