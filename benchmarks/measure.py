"""Steady-state rate, trainer CPU and memory of something that yields elements."""

import os
import re
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from systems import WORKERS
from workload import Figures

CPU = "trainer CPU %"
MEMORY = "peak PSS MB"
MB = 1e6

Loader = AbstractContextManager[Iterable[Any]]
"""Starts a system on entry, gives the trainer its elements, and stops the system on exit."""


@dataclass(frozen=True)
class Meter:
    """Measures a rate in `unit`, of which each element is worth `per_element`."""

    unit: str
    per_element: float = 1
    warm_up_seconds: float = 1
    window_seconds: float = 3
    trainer: Callable[[Iterable[Any]], Iterator[Any]] = iter

    def __call__(self, loader: Loader) -> Figures:
        with loader as iterable:
            elements = self.trainer(iterable)
            next(elements)
            return self.rate(elements) | peak_memory(elements)

    def rate(self, elements: Iterator[Any]) -> Figures:
        _consume(elements, self.warm_up_seconds)
        cpu_before = time.process_time()
        counts, times = _consume(elements, self.window_seconds)
        cpu = time.process_time() - cpu_before
        # Workers deliver in bursts. A fitted slope depends far less than count / time does on
        # where the window's two ends fall among them.
        seconds_each = statistics.linear_regression(counts, times).slope
        return {self.unit: self.per_element / seconds_each, CPU: 100 * cpu / times[-1]}


def bare_rate(meter: Meter, elements: Callable[[], Iterator[Any]]) -> Figures:
    """A limit: the total of worker processes that deliver to nobody."""
    with ProcessPoolExecutor(WORKERS) as pool:
        return {meter.unit: sum(pool.map(_rate_alone, [meter] * WORKERS, [elements] * WORKERS))}


def _rate_alone(meter: Meter, elements: Callable[[], Iterator[Any]]) -> float:
    next(iterator := elements())
    return meter.rate(iterator)[meter.unit]


def peak_rss(pid: int) -> int:
    """The kernel's own high-water mark. Unlike `ru_maxrss`, it is not inherited from the parent."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024


def peak_memory(elements: Iterator[Any]) -> Figures:
    """The largest of a few PSS samples of this trial's processes, while they keep working.

    Reading PSS walks and locks page tables, so this is for after the timed window.
    """
    samples = []
    for _ in range(3):
        _consume(elements, 0.05)
        samples.append(_trial_pss())
    return {MEMORY: max(samples) / MB}


def process_tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def _trial_pss() -> int:
    total = 0
    for process in process_tree(os.getpgid(0)):  # A trial leads its own process group.
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def _consume(elements: Iterator[Any], seconds: float) -> tuple[list[int], list[float]]:
    """Reads for `seconds`, and returns how many elements had arrived by what times."""
    counts, times, stride = [0], [0.0], 1
    start = time.perf_counter()
    while times[-1] < seconds:
        deque(islice(elements, stride - 1), maxlen=0)
        next(elements)  # Raises if the input ran out, which would otherwise look like speed.
        counts.append(counts[-1] + stride)
        times.append(time.perf_counter() - start)
        # The fastest pipelines yield an element in less time than it takes to note the clock.
        stride = max(1, min(2 * stride, int(0.005 * counts[-1] / times[-1])))
    return counts, times
