"""Single ops on trivial functions in one process, with each element handed to Python.

Feedline and tf.data spell these ops alike, so one function builds the pipeline for both. Grain has
no equivalent of `ignore_errors` or `group_by_window`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from measure import Meter
from systems import ENDLESS, feedline, grain, tf_data
from workload import Figures, Row, Workload, beats_best_peer

WEIGHTS = [0.5, 0.3, 0.2]

Build = Callable[[Any], Any]
"""Makes a pipeline from a system's dataset class."""

# With no workers to fill a buffer, the rate is steady almost at once.
meter = Meter("elements/s", warm_up_seconds=0.2, window_seconds=1)


def inputs(dataset: Any) -> list[Any]:
    return [dataset.range(ENDLESS) for _ in WEIGHTS]


def choose(dataset: Any) -> Any:
    return dataset.choose_from_datasets(inputs(dataset), dataset.range(len(WEIGHTS)).repeat())


def choose_in_grain(dataset: Any) -> Any:
    from grain.transforms import DatasetSelectionMap

    class RoundRobin(DatasetSelectionMap):
        def __len__(self) -> int:
            return ENDLESS

        def __getitem__(self, index: int) -> tuple[int, int]:
            return index % len(WEIGHTS), index // len(WEIGHTS)

    return dataset.select_from_datasets(inputs(dataset), RoundRobin())


def sample(dataset: Any) -> Any:
    return dataset.sample_from_datasets(inputs(dataset), WEIGHTS, seed=0)


def sample_in_grain(dataset: Any) -> Any:
    """The nearest op: it keeps the proportions, but in a fixed pattern and with no draws."""
    return dataset.mix(inputs(dataset), WEIGHTS)


def ignore_errors(dataset: Any) -> Any:
    one_in_a_hundred_fails = dataset.range(ENDLESS).map(lambda x: x // (x % 100))
    return one_in_a_hundred_fails.ignore_errors(log_warning=False)


def group_by_window(dataset: Any) -> Any:
    return dataset.range(ENDLESS).group_by_window(lambda x: x % 10, lambda key, window: window, 32)


def map_filter(dataset: Any) -> Any:
    return dataset.range(ENDLESS).map(lambda x: x + 1).filter(lambda x: x % 2 == 0)


def with_feedline(build: Build) -> Figures:
    return meter(nullcontext(build(feedline.dataset_class())))


def with_tf_data(build: Build) -> Figures:
    # Its defaults: turning off autotuning or its thread pool makes it no faster.
    return meter(nullcontext(build(tf_data.dataset_class())))


def with_grain(build: Build) -> Figures:
    return meter(nullcontext(grain.unthreaded(build(grain.dataset_class()))))


def workload(name: str, ops: str, build: Build, in_grain: Build | None = None) -> Workload:
    rows = [
        Row("feedline", lambda: with_feedline(build)),
        Row("tf.data", lambda: with_tf_data(build)),
    ]
    if in_grain:
        rows.append(Row("grain", lambda: with_grain(in_grain)))
    return Workload(name, f"{ops} in one process", rows, [beats_best_peer(meter.unit, 5)])


WORKLOADS = [
    workload("choose", "choose_from_datasets", choose, choose_in_grain),
    workload("sample", "sample_from_datasets", sample, sample_in_grain),
    workload("ignore-errors", "ignore_errors", ignore_errors),
    workload("group-by-window", "group_by_window", group_by_window),
    workload("map-filter", "map and filter", map_filter, map_filter),
]
