"""Shows any op whose time or memory grows faster than it should with the input."""

import os
import time
from collections import deque

from measure import MB, peak_rss
from systems import feedline
from workload import Figures, Row, Target, Workload, ratio

COUNT = 100_000
SECONDS = "seconds"
PEAK = "peak RSS MB"


def read_all(count: int) -> None:
    dataset = feedline.dataset_class()
    source = dataset.range(count)
    chosen = dataset.choose_from_datasets([source, source], dataset.range(2).repeat())
    pipeline = (
        dataset.sample_from_datasets([chosen, source], [2 / 3, 1 / 3])
        .map(lambda x: x + 1 // (x % 100))
        .ignore_errors(log_warning=False)
        .filter(lambda x: x % 7)
        .group_by_window(lambda x: x % 10, lambda key, window: window, 32)
    )
    deque(pipeline, maxlen=0)


def one_pass(count: int) -> Figures:
    read_all(1000)  # Imports and other first-time costs would flatter the larger input.
    start = time.perf_counter()
    read_all(count)
    return {SECONDS: time.perf_counter() - start, PEAK: peak_rss(os.getpid()) / MB}


WORKLOADS = [
    Workload(
        "scaling",
        "both mixes, map, ignore_errors, filter and group_by_window on ten times the input",
        rows=[
            Row("feedline", lambda: one_pass(COUNT), "1x"),
            Row("feedline", lambda: one_pass(10 * COUNT), "10x"),
        ],
        # The bounds are ten and one, with room for noise.
        targets=[
            Target("time, 10x / 1x", ratio(SECONDS, "feedline 10x", "feedline 1x"), at_most=12),
            Target("memory, 10x / 1x", ratio(PEAK, "feedline 10x", "feedline 1x"), at_most=1.1),
        ],
    )
]
