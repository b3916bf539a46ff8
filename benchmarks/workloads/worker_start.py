"""How soon a new worker is of use, and what it holds while it has nothing to do."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from measure import MB, process_tree
from systems import feedline, tf_data
from systems.server import Server
from workload import Figures, Medians, Row, Target, Workload, ratio

READY = "seconds to ready"
SETTLE_SECONDS = 1.5


def start(dispatcher: AbstractContextManager[str], worker: Callable[[str], Server]) -> Figures:
    with dispatcher as address:
        earlier = process_tree(os.getpid())
        launched = time.perf_counter()
        with worker(address):
            figures = {READY: time.perf_counter() - launched}
            time.sleep(SETTLE_SECONDS)
            # TensorFlow's dispatcher lives in this process, and Feedline's in a child.
            figures["dispatcher RSS MB"] = earlier[-1].memory_info().rss / MB
            added = [process for process in process_tree(os.getpid()) if process not in earlier]
            first, *children = (process.memory_info().rss / MB for process in added)
    figures["worker RSS MB"] = first
    if children:
        figures["executor RSS MB"] = max(children)
    return figures


def largest_rss(medians: Medians) -> float:
    return max(value for name, value in medians["feedline"].items() if name != READY)


WORKLOADS = [
    Workload(
        "worker-start",
        "a worker from launch until it has joined its dispatcher, then idle",
        rows=[
            Row("feedline", lambda: start(feedline.dispatcher(), feedline.worker)),
            Row("tf.data", lambda: start(tf_data.dispatcher(), tf_data.worker)),
        ],
        targets=[
            Target("times sooner than tf.data", ratio(READY, "tf.data", "feedline"), at_least=4),
            Target("largest idle process, MB", largest_rss, at_most=100),
        ],
    )
]
