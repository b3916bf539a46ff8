"""Whether 32 executors give 32 times one, with default settings.

The function waits and does not compute, so the executors need no more cores than the machine has.
"""

import time
from functools import partial

from measure import Meter
from systems import feedline
from workload import Figures, Row, Target, Workload

EXECUTORS = 32
WAIT_SECONDS = 0.01

meter = Meter("elements/s", warm_up_seconds=4, window_seconds=5)


def fetch(index: int) -> int:
    time.sleep(WAIT_SECONDS)
    return index


def read(kind: str, executors: int) -> Figures:
    dataset = feedline.pipeline(fetch)
    return meter(feedline.loader(dataset.filter(bool) if kind == "stream" else dataset, executors))


def scales(kind: str) -> Target:
    def share(medians: dict[str, Figures]) -> float:
        one, many = (medians[f"feedline {kind}, {n}"][meter.unit] for n in (1, EXECUTORS))
        return 100 * many / (EXECUTORS * one)

    return Target(f"{kind}, % of {EXECUTORS} times one", share, at_least=90)


KINDS = "indexed", "stream"
WORKLOADS = [
    Workload(
        "scale-out",
        f"1 and {EXECUTORS} executors on a function that waits 10 ms",
        rows=[
            Row("feedline", partial(read, kind, executors), f"{kind}, {executors}")
            for kind in KINDS
            for executors in (1, EXECUTORS)
        ],
        targets=[scales(kind) for kind in KINDS],
    )
]
