"""Whether the statistics are right, and what keeping them costs."""

import statistics
import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

from systems import ENDLESS, feedline
from workload import Figures, Row, Target, Workload
from workloads.small_elements import plus_one

STEP_SECONDS = 0.06
NOT_WAITING = 0.05
"""As the status has it. The loader's own work in `next()` counts, and no executor can end that."""
SUGGESTED, ENOUGH, NAMED = "suggested", "ends the waiting", "slow one named"
COST = "cost %"
_PAIRS = 101
_WINDOW = 1 << 18


def quick(element: int) -> int:
    time.sleep(0.015)
    return element


def slow(element: int) -> int:
    time.sleep(0.33)
    return element


def train(dataset: Any, address: str) -> dict[str, Any]:
    """Long enough that the statistics' window has none of the start in it."""
    with dataset.distribute(address) as loader:
        deadline = time.monotonic() + 10
        for _ in loader:
            time.sleep(STEP_SECONDS)
            if time.monotonic() > deadline:
                break
        return loader.stats()


def suggestion(kind: str) -> Figures:
    """What is suggested at two executors, and how many it takes when they are added one by one."""
    dataset = feedline.dataset_class().range(1, ENDLESS)
    dataset = dataset.filter(bool) if kind == "stream" else dataset
    dataset = dataset.map(quick).map(quick).map(slow).map(quick).map(quick)
    with feedline.dispatcher() as address, ExitStack() as workers:
        workers.enter_context(feedline.worker(address, 2))
        first = train(dataset, address)
        workers.enter_context(feedline.worker(address, 3))
        executors = 5  # Fewer cannot be enough: an element takes 6.5 steps.
        while train(dataset, address)["wait_share"] > NOT_WAITING:
            workers.enter_context(feedline.worker(address, 1))
            executors += 1
    named = first["slowest_op"] == "map(slow)"
    return {SUGGESTED: first["wanted_executors"], ENOUGH: executors, NAMED: named}


def cost() -> Figures:
    """CPU time with and without statistics, in turns, on the quickest pipeline.

    The inline service runs the executor's and the loader's code in one thread. It has no transport
    to dilute the cost, and is steady enough to show a per cent.
    """
    from feedline.client.statistics import Counts
    from feedline.pipeline.op import Op
    from feedline.worker.ledger import Ledger

    def seconds() -> float:
        with feedline.pipeline(plus_one).distribute("inline") as loader:
            elements = iter(loader)
            deque(islice(elements, _WINDOW), maxlen=0)
            began = time.process_time()
            deque(islice(elements, _WINDOW), maxlen=0)
            return time.process_time() - began

    def seconds_without() -> float:
        with (
            mock.patch.object(Op, "timed", False),
            mock.patch.object(Ledger, "__init__", lambda *_: None),
            mock.patch.object(Ledger, "sending", mock.Mock(seconds=0.0), create=True),
            mock.patch.object(Ledger, "settle", lambda *_: None),
            mock.patch.object(Counts, "__add__", lambda counts, _: counts),
            mock.patch.object(Counts, "of", lambda _: None),
        ):
            return seconds()

    ratios = [seconds() / seconds_without() for _ in range(_PAIRS)]
    return {COST: 100 * (statistics.median(ratios) - 1)}


def is_close(kind: str) -> Target:
    def error(medians: dict[str, Figures]) -> float:
        row = medians[f"feedline {kind}"]
        return 100 * abs(row[SUGGESTED] / row[ENOUGH] - 1)

    return Target(f"{kind}, % off", error, at_most=25)


KINDS = "indexed", "stream"
WORKLOADS = [
    Workload(
        "wanted-executors",
        "one slow function among five, and a trainer that takes 60 ms a step",
        rows=[Row("feedline", partial(suggestion, kind), kind) for kind in KINDS],
        targets=list(map(is_close, KINDS)),
    ),
    Workload(
        "statistics-cost",
        "integers through a function, with and without statistics",
        rows=[Row("feedline", cost)],
        targets=[Target(COST, lambda medians: medians["feedline"][COST], at_most=3)],
    ),
]
