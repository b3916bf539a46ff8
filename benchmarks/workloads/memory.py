"""Whether memory stays within the documented budgets, whatever the amount of data.

A figure is how far a process's peak resident memory rose above what it was after a small job.
Pages of shared memory count in both the trainer and the executor.
"""

import time
from functools import partial
from typing import Any

import numpy as np
import psutil

from measure import MB, peak_rss
from systems import feedline
from workload import Figures, Row, Target, Workload

READ_AHEAD = 256 << 20  # The default of max_buffer_bytes.
CACHE = 256 << 20  # The default of --cache-bytes.
IN_TRANSIT = 64 << 20  # Room for the reply in hand.
GRPC_BUFFERS = 64 << 20
GB = 1000 * int(MB)
PAUSES = 4

SWEEP = {"job_name": "sweep", "trainer_id": "a"}  # Fills the executors' caches.
GRPC = {"data_transfer_protocol": "grpc"}


def read(count: int, size: int, stream: bool = False, **options: Any) -> Figures:
    dataset = feedline.dataset_class().range(count).map(lambda i: np.full(size, i % 256, np.uint8))
    with feedline.cluster() as address:
        with feedline.dataset_class().range(1000).distribute(address) as small_job:
            list(small_job)
        trainer = psutil.Process()
        executors = [executor for child in trainer.children() for executor in child.children()]
        before = {process: peak_rss(process.pid) for process in (trainer, *executors)}
        with (dataset.filter(len) if stream else dataset).distribute(address, **options) as loader:
            elements = iter(loader)
            for index in range(count):
                next(elements).max()
                if index % (count // PAUSES) == 0:
                    time.sleep(0.5)  # The trainer falls behind, so every buffer fills.
            rise = {process: peak_rss(process.pid) - idle for process, idle in before.items()}
    # One element may always be read ahead, beside the one in use. An executor is making a third.
    ahead = max(READ_AHEAD, size) + size + IN_TRANSIT + GRPC_BUFFERS * (options == GRPC)
    return {
        "trainer MB": rise.pop(trainer) / MB,
        "trainer budget": ahead / MB,
        "executor MB": max(rise.values()) / MB,
        "executor budget": (ahead + size + CACHE) / MB,
    }


def within_budget(process: str) -> Target:
    def worst(medians: dict[str, Figures]) -> float:
        rows = (medians[row.name] for row in ROWS)
        return max(100 * row[f"{process} MB"] / row[f"{process} budget"] for row in rows)

    return Target(f"{process}, highest % of its budget", worst, at_most=100)


ROWS = [
    *(
        Row("feedline", partial(read, 1000 * times, int(MB), **options), f"{name}, {times} GB")
        for name, options in [
            ("indexed", {}),
            ("sweep", SWEEP),
            ("grpc stream", GRPC | {"stream": True}),
        ]
        for times in (1, 10)
    ),
    Row("feedline", partial(read, 1000, 10 * int(MB), stream=True), "stream of 10 MB elements"),
    Row("feedline", partial(read, 400, 10 * int(MB), True, **GRPC), "the same, grpc"),
    Row("feedline", partial(read, 8, GB), "1 GB elements"),
    Row("feedline", partial(read, 8, GB, **GRPC), "1 GB elements, grpc"),
]
WORKLOADS = [
    Workload(
        "memory",
        "the rise in peak memory on 1 and 10 GB of 1 MB elements, and on elements of 1 GB",
        rows=ROWS,
        targets=[within_budget("trainer"), within_budget("executor")],
        timeout_seconds=600,
    )
]
