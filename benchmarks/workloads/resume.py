"""The cost of saving a position, and of going on from it early and late in an epoch."""

import json
import statistics
import time
from collections import deque
from itertools import islice
from typing import Any

from systems import ENDLESS, feedline
from workload import Figures, Row, Target, Workload

LANES = 64
EARLY, LATE, SAVE = "ms after 10^4", "ms after 10^7", "state_dict() ms"
DEPTHS = {EARLY: 10**4, LATE: 10**7}
RESUMES = 5
# A resume is over only when every lane has delivered again.
ELEMENTS_AFTER = 4 * LANES


def resume_ms(loader: Any, state: str, expected: list[int]) -> float:
    start = time.perf_counter()
    loader.load_state_dict(json.loads(state))
    elements = list(islice(loader, len(expected)))
    elapsed = time.perf_counter() - start
    if elements != expected:
        raise RuntimeError("The resumed loader gave other elements than the unbroken one.")
    return 1000 * elapsed


def save_ms(loader: Any) -> float:
    start = time.perf_counter()
    loader.state_dict()
    return 1000 * (time.perf_counter() - start)


def save_and_resume(dataset: Any, **options: Any) -> Figures:
    checkpoints = {}
    with feedline.loader(dataset, **options) as loader:
        elements, position = iter(loader), 0
        for name, depth in DEPTHS.items():
            deque(islice(elements, depth - position), maxlen=0)
            state = json.dumps(loader.state_dict())
            checkpoints[name] = state, list(islice(elements, ELEMENTS_AFTER))
            position = depth + ELEMENTS_AFTER
        saves = [save_ms(loader) for _ in islice(elements, 1000)]

    # Another cluster and a new job each time, so that nothing is left in a cache. The median
    # leaves out the first resume's wait for the cluster to warm up.
    resumes: dict[str, list[float]] = {name: [] for name in DEPTHS}
    with feedline.cluster() as address:
        for _ in range(RESUMES):
            for name, checkpoint in checkpoints.items():
                with dataset.distribute(address, **options) as loader:
                    resumes[name].append(resume_ms(loader, *checkpoint))
    return {name: statistics.median(times) for name, times in (resumes | {SAVE: saves}).items()}


def shuffled() -> Any:
    return feedline.dataset_class().range(ENDLESS).shuffle()


def indexed() -> Figures:
    return save_and_resume(shuffled())


def stream() -> Figures:
    return save_and_resume(shuffled().filter(lambda x: x % 10), lanes=LANES)


def no_slower_late(row: str) -> Target:
    return Target(
        f"{row}, late / early", lambda medians: medians[row][LATE] / medians[row][EARLY], at_most=2
    )


WORKLOADS = [
    Workload(
        "resume",
        "resuming on another cluster: an indexed pipeline, and a stream in 64 lanes",
        rows=[Row("feedline", indexed, "indexed"), Row("feedline", stream, "stream")],
        targets=[
            no_slower_late("feedline indexed"),
            no_slower_late("feedline stream"),
            Target(SAVE, lambda medians: medians["feedline stream"][SAVE], at_most=1),
        ],
    )
]
