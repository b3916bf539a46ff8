"""Epochs with next to no data, so that ending one and beginning the next is the work."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from measure import Meter
from systems import WORKERS, dataloader, feedline, grain, ray, tf_data
from workload import Figures, Row, Target, Workload, ratio

COUNT = 100


def epochs(loader: Iterable[Any]) -> Iterator[None]:
    while True:
        if (delivered := sum(1 for _ in loader)) != COUNT:
            raise RuntimeError(f"An epoch had {delivered} elements, not {COUNT}.")
        yield


meter = Meter("epochs/s", trainer=epochs)


def with_feedline() -> Figures:
    return meter(feedline.loader(feedline.dataset_class().range(COUNT)))


def with_dataloader() -> Figures:
    # The whole epoch is asked for at once.
    return meter(dataloader.loader(int, count=COUNT, prefetch_factor=COUNT // WORKERS))


def with_grain() -> Figures:
    return meter(grain.loader(int, count=COUNT))


def with_ray() -> Figures:
    # One block, because each costs a task.
    return meter(nullcontext(ray.start().range(COUNT, override_num_blocks=1).iter_rows()))


def with_tf_data(**options: Any) -> Figures:
    return meter(tf_data.loader(tf_data.dataset_class().range(COUNT), **options))


WORKLOADS = [
    Workload(
        "next-epoch",
        "one more epoch of 100 integers",
        rows=[
            Row("feedline", with_feedline),
            Row("dataloader", with_dataloader),
            Row("grain", with_grain),
            Row("ray", with_ray),
            Row("tf.data", with_tf_data),
            # An epoch ends at a task refresh, whose interval only a private function can set.
            Row("tf.data", partial(with_tf_data, task_refresh_interval_hint_ms=5), "private API"),
        ],
        targets=[Target("feedline / tf.data", ratio(meter.unit, "feedline", "tf.data"), 20)],
    )
]
