"""Small elements that cost little to make, so that handing them over is the work."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from measure import Meter
from systems import ENDLESS, dataloader, feedline, grain, ray, tf_data
from workload import Figures, Row, Workload, beats_best_peer

FLOATS = 1024


def plus_one(index: Any) -> Any:
    return index + 1


def make_row(index: int) -> dict[str, Any]:
    return {"id": index, "features": np.full(FLOATS, index, np.float32)}


def make_row_in_tensorflow(index: Any) -> dict[str, Any]:
    import tensorflow as tf

    return {"id": index, "features": tf.fill([FLOATS], tf.cast(index, tf.float32))}


def columns(elements: list[Any]) -> dict[str, np.ndarray]:
    if not isinstance(elements[0], dict):
        return {"value": np.array(elements)}
    return {key: np.array([element[key] for element in elements]) for key in elements[0]}


@dataclass(frozen=True)
class Work:
    make: Callable[[int], Any]
    make_in_tensorflow: Callable[[Any], Any]
    ray_block_size: int
    batch_size: int | None = None

    @property
    def meter(self) -> Meter:
        return Meter("rows/s", self.batch_size) if self.batch_size else Meter("elements/s")

    def with_feedline(self) -> Figures:
        return self.meter(feedline.loader(feedline.pipeline(self.make, self.batch_size)))

    def in_process(self) -> Figures:
        return self.meter(nullcontext(feedline.pipeline(self.make, self.batch_size)))

    def with_dataloader(self) -> Figures:
        from torch.utils.data import default_convert

        def collate(rows: list[Any]) -> Any:  # Quicker than the default, a tensor for each row.
            return default_convert(columns(rows))

        # Single arrays stay arrays: as tensors, each would get a shared-memory segment of its own.
        collate_fn = collate if self.batch_size else lambda element: element
        return self.meter(dataloader.loader(self.make, self.batch_size, collate_fn=collate_fn))

    def with_dataloader_in_lists(self) -> Figures:
        """What a user gets by sending lists of elements and taking them apart in the trainer."""
        lists = dataloader.loader(self.make, batch_size=64, collate_fn=list)
        return replace(self.meter, trainer=chain.from_iterable)(lists)

    def with_grain(self) -> Figures:
        buffer_size = 8 if self.batch_size else 64  # Fewer waits than with one or two.
        return self.meter(grain.loader(self.make, self.batch_size, buffer_size=buffer_size))

    def with_ray(self) -> Figures:
        # Faster than `map`, which builds its blocks row by row, and than smaller blocks.
        dataset = ray.pipeline(lambda ids: columns(list(map(self.make, ids))), self.ray_block_size)
        size = self.batch_size
        return ray.measure(
            self.meter, dataset.iter_batches(batch_size=size) if size else dataset.iter_rows()
        )

    def with_tf_data(self) -> Figures:
        dataset = tf_data.dataset_class().range(ENDLESS).map(self.make_in_tensorflow)
        dataset = dataset.batch(self.batch_size) if self.batch_size else dataset
        return self.meter(tf_data.loader(dataset, **tf_data.UNSHARDED))

    def workload(self, name: str, description: str, factor: float) -> Workload:
        rows = [
            Row("feedline", self.with_feedline),
            Row("dataloader", self.with_dataloader),
            Row("grain", self.with_grain),
            Row("ray", self.with_ray),
            Row("tf.data", self.with_tf_data),
            Row("feedline", self.in_process, "in-process"),
        ]
        if not self.batch_size:
            rows.append(Row("dataloader", self.with_dataloader_in_lists, "in lists"))
        return Workload(name, description, rows, [beats_best_peer(self.meter.unit, factor)])


rows_of_4_kb = Work(make_row, make_row_in_tensorflow, ray_block_size=8192)

WORKLOADS = [
    Work(plus_one, plus_one, ray_block_size=65536).workload(
        "integers", "integers through a Python function, handed to the trainer one by one", 5
    ),
    rows_of_4_kb.workload(
        "small-elements", "dicts holding a 4 KB array, handed to the trainer one by one", 3
    ),
    replace(rows_of_4_kb, batch_size=256).workload(
        "row-batches", "dicts holding a 4 KB array, in batches of 256", 2
    ),
]
