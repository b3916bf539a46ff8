"""Whether one slow worker holds back the rest.

The function waits and does not compute, so four workers need no more cores than the machine has.
"""

import os
import time
import timeit
from contextlib import ExitStack
from functools import partial
from typing import Any

from measure import Meter
from systems import feedline
from workload import Figures, Row, Target, Workload

SLOWDOWN_VARIABLE = "BENCHMARK_SLOWDOWN"
SLOWDOWNS = [1, 1, 1, 5]
WAIT_SECONDS = 0.005
SHARE = "% of the workers' sum"

# The warm-up leaves time to find the slow worker and move work away from it.
meter = Meter("elements/s", warm_up_seconds=5, window_seconds=4)


def wait(slowdown: int) -> None:
    time.sleep(WAIT_SECONDS * slowdown)


def fetch(index: int) -> int:
    wait(int(os.environ[SLOWDOWN_VARIABLE]))
    return index


def rate_alone(slowdown: int) -> float:
    """Measured, because a sleep always lasts longer than was asked."""
    return 10 / timeit.timeit(partial(wait, slowdown), number=10)


def read(dataset: Any) -> Figures:
    ideal = sum(rate_alone(slowdown) for slowdown in SLOWDOWNS)
    with feedline.dispatcher() as address, ExitStack() as workers:
        for slowdown in SLOWDOWNS:
            workers.enter_context(feedline.worker(address, 1, **{SLOWDOWN_VARIABLE: str(slowdown)}))
        figures = meter(dataset.distribute(address))
    return figures | {SHARE: 100 * figures[meter.unit] / ideal}


def keeps_up(row: str) -> Target:
    return Target(f"{row}, {SHARE}", lambda medians: medians[row][SHARE], at_least=85)


WORKLOADS = [
    Workload(
        "slow-worker",
        "four workers on a function that waits, one of them five times slower",
        rows=[
            Row("feedline", lambda: read(feedline.pipeline(fetch)), "indexed"),
            Row("feedline", lambda: read(feedline.pipeline(fetch).filter(bool)), "stream"),
        ],
        targets=[keeps_up("feedline indexed"), keeps_up("feedline stream")],
    )
]
