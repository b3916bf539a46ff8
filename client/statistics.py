"""What a loader counts, and the rates that it derives for `stats()` and for the dispatcher."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from feedline.pipeline.timing import Stopwatch
from feedline.protos.executor_pb2 import Reply
from feedline.protos.usage_pb2 import Outline, Usage, Work

WINDOW_SECONDS = 5.0
_WINDOW_ELEMENTS = 16
_LONGEST_WINDOW_SECONDS = 300.0
"""Where elements are rare, rates look further back, to see enough of them."""
_SAMPLE_SECONDS = 0.25


@dataclass
class Counts:
    """Of replies."""

    reads: int = 0
    elements: int = 0
    nbytes: int = 0
    hits: int = 0
    dropped: int = 0
    op_elements: tuple[int, ...] = ()
    op_seconds: tuple[float, ...] = ()
    outline: Outline | None = None

    @staticmethod
    def of(reply: Reply) -> "Counts":
        work = reply.work
        counts = reply.count, reply.nbytes, reply.hits, reply.dropped
        return Counts(1, *counts, tuple(work.elements), tuple(work.seconds), work.outline)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.reads + other.reads,
            self.elements + other.elements,
            self.nbytes + other.nbytes,
            self.hits + other.hits,
            self.dropped + other.dropped,
            tuple(map(sum, zip_longest(self.op_elements, other.op_elements, fillvalue=0))),
            tuple(map(sum, zip_longest(self.op_seconds, other.op_seconds, fillvalue=0))),
            self.outline or other.outline,
        )


class _Sample(NamedTuple):
    at: float
    delivered: int
    waited: float
    starved: float
    counts: Counts


class Statistics:
    """`delivered` is how many elements the user has had."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.waiting = Stopwatch()
        """Runs while the user's `next()` has no element to give,"""
        self.starving = Stopwatch()
        """and this one while any thread of the loader waits for an executor."""
        self._lock = threading.Lock()
        self._samples: deque[_Sample] = deque()
        self._costs: list[float] = []
        self._element_bytes = 0.0

    def add(self, counts: Counts, delivered: Callable[[], int]) -> None:
        self.counts += counts
        if not self._samples and counts.elements:  # Starting up says nothing of the steady state.
            self._samples.append(self._sample(delivered()))

    def _sample(self, delivered: int) -> _Sample:
        waits = self.waiting.seconds, self.starving.seconds
        return _Sample(time.perf_counter(), delivered, *waits, self.counts)

    def usage(self, delivered: int) -> Usage:
        with self._lock:
            now = self._sample(delivered)
            counts = now.counts
            usage = Usage(
                elements=counts.elements,
                bytes=counts.nbytes,
                wait_seconds=now.waited,
                cache_hits=counts.hits,
                dropped=counts.dropped,
                work=Work(
                    outline=counts.outline, elements=counts.op_elements, seconds=counts.op_seconds
                ),
                wait_share=float(now.waited > 0),
            )
            if self._samples:
                self._add_rates(usage, self._window_start(now), now)
        return usage

    def _window_start(self, now: _Sample) -> _Sample:
        samples = self._samples
        if now.at > samples[-1].at + _SAMPLE_SECONDS:
            samples.append(now)
        while len(samples) > 1 and (age := now.at - samples[1].at) > WINDOW_SECONDS:
            enough = now.delivered - samples[1].delivered >= _WINDOW_ELEMENTS
            if not enough and age < _LONGEST_WINDOW_SECONDS:
                break
            samples.popleft()
        return samples[0]

    def _add_rates(self, usage: Usage, then: _Sample, now: _Sample) -> None:
        # What is read ahead comes in bursts, so rates are of what the user took.
        since = then.counts if now.counts.elements > then.counts.elements else Counts()
        if since is then.counts or not self._costs:
            received = now.counts.elements - since.elements
            spent = zip_longest(now.counts.op_seconds, since.op_seconds, fillvalue=0)
            self._costs = [max(0, after - before) / received for after, before in spent]
            self._element_bytes = (now.counts.nbytes - since.nbytes) / received
        seconds = max(now.at - then.at, 1e-9)
        usage.elements_per_second = rate = max(0, now.delivered - then.delivered) / seconds
        usage.bytes_per_second = rate * self._element_bytes
        usage.wait_share = min(1, (now.waited - then.waited) / seconds)
        usage.starved_share = min(usage.wait_share, (now.starved - then.starved) / seconds)
        if rate or not usage.starved_share:
            usage.loads.extend(cost * rate for cost in self._costs)
