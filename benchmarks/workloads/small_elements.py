"""Small unbatched elements, so that the cost of handing each one over is the work."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from measure import Meter
from systems import ENDLESS, dataloader, feedline, grain, ray, tf_data
from workload import Figures, Row, Workload, beats_best_peer

FLOATS = 1024

meter = Meter("elements/s")


def make_element(index: int) -> dict[str, Any]:
    return {"id": index, "features": np.full(FLOATS, index, np.float32)}


def with_feedline() -> Figures:
    return meter(feedline.loader(feedline.pipeline(make_element)))


def in_process() -> Figures:
    return meter(nullcontext(feedline.pipeline(make_element)))


def with_dataloader() -> Figures:
    # Arrays stay arrays: as tensors, each would get a shared-memory segment of its own.
    return meter(dataloader.loader(make_element, collate_fn=dict))


def with_dataloader_in_lists() -> Figures:
    """What a user gets by sending lists of elements and taking them apart in the trainer."""
    lists = dataloader.loader(make_element, batch_size=64, collate_fn=list)
    return replace(meter, trainer=chain.from_iterable)(lists)


def with_grain() -> Figures:
    return meter(grain.loader(make_element, buffer_size=64))  # Fewer waits than with a few.


def with_ray() -> Figures:
    def make_columns(indices: list[int]) -> dict[str, np.ndarray]:
        elements = [make_element(index) for index in indices]
        return {key: np.array([element[key] for element in elements]) for key in elements[0]}

    # Faster than `map`, which builds its blocks row by row, and than smaller blocks.
    return ray.measure(meter, ray.pipeline(make_columns, block_size=8192).iter_rows())


def with_tf_data() -> Figures:
    import tensorflow as tf

    dataset = tf.data.Dataset.range(ENDLESS).map(
        lambda i: {"id": i, "features": tf.fill([FLOATS], tf.cast(i, tf.float32))}
    )
    # Without sharding, workers do not ask the dispatcher for each index. Each then makes its own
    # copy of the data, which is no less work for an element.
    options = {"processing_mode": "parallel_epochs", "max_outstanding_requests": 16}
    return meter(tf_data.loader(dataset, **options))


WORKLOADS = [
    Workload(
        "small-elements",
        "dicts holding a 4 KB array, handed to the trainer one by one",
        rows=[
            Row("feedline", with_feedline),
            Row("dataloader", with_dataloader),
            Row("grain", with_grain),
            Row("ray", with_ray),
            Row("tf.data", with_tf_data),
            Row("dataloader", with_dataloader_in_lists, "in lists"),
            Row("feedline", in_process, "in-process"),
        ],
        targets=[beats_best_peer(meter.unit, 3)],
    )
]
