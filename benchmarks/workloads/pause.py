"""The longest that a trainer waits when one of two workers is killed or frozen."""

import os
import signal
import time
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from measure import process_tree
from systems import feedline
from workload import Figures, Row, Target, Workload

PAUSE = "longest wait s"
FAULTS = {"kill": (signal.SIGKILL, 3, 1), "freeze": (signal.SIGSTOP, 16, 15)}
"""The signal, how long to read on after it, and the longest pause allowed."""


def fetch(index: int) -> int:
    time.sleep(0.002)
    return index


def longest_wait(elements: Any, seconds: float) -> float:
    longest, start = 0.0, time.perf_counter()
    while (before := time.perf_counter()) < start + seconds:
        next(elements)
        longest = max(longest, time.perf_counter() - before)
    return longest


def pause(fault: str, stream: bool) -> Figures:
    number, seconds, _ = FAULTS[fault]
    dataset = feedline.pipeline(fetch)
    with feedline.dispatcher() as address, feedline.worker(address, 1):
        others = process_tree(os.getpid())
        with feedline.worker(address, 1):
            victims = [process for process in process_tree(os.getpid()) if process not in others]
            elements = iter((dataset.filter(bool) if stream else dataset).distribute(address))
            longest_wait(elements, 3)
            for victim in reversed(victims):
                victim.send_signal(number)
            try:
                return {PAUSE: longest_wait(elements, seconds)}
            finally:
                for victim in victims:  # A frozen executor cannot notice that its parent has gone.
                    with suppress(psutil.NoSuchProcess):
                        victim.kill()


CASES = {f"{kind}, {fault}": (fault, kind) for fault in FAULTS for kind in ("indexed", "stream")}

WORKLOADS = [
    Workload(
        "pause",
        "one of two workers is killed or frozen",
        rows=[
            Row("feedline", partial(pause, fault, kind == "stream"), name)
            for name, (fault, kind) in CASES.items()
        ],
        targets=[
            Target(
                f"{name}, {PAUSE}",
                lambda medians, name=name: medians[f"feedline {name}"][PAUSE],
                at_most=FAULTS[fault][2],
            )
            for name, (fault, _) in CASES.items()
        ],
    )
]
