"""A costly function, where the best a loader can do is add nothing to it.

tf.data service has no row, because its workers cannot call Pillow.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np

import photos
from measure import Meter
from photos import BATCH_SIZE
from systems import dataloader, feedline, grain, ray
from workload import Figures, Row, Workload, beats_best_peer

meter = Meter("images/s", per_element=BATCH_SIZE)


def decoder() -> Callable[[int], np.ndarray]:
    return partial(photos.decode_nth, photos.paths())


def with_feedline() -> Figures:
    return meter(feedline.loader(feedline.pipeline(decoder(), BATCH_SIZE)))


def in_process() -> Figures:
    return meter(nullcontext(feedline.pipeline(decoder(), BATCH_SIZE)))


def with_dataloader() -> Figures:
    return meter(dataloader.loader(decoder(), BATCH_SIZE))


def with_grain() -> Figures:
    return meter(grain.loader(decoder(), BATCH_SIZE))


def with_ray() -> Figures:
    decode = decoder()

    def make_columns(indices: list[int]) -> dict[str, np.ndarray]:
        return {"image": np.stack([decode(index) for index in indices])}

    # With smaller blocks, or with the default limits on running ahead, cores idle between tasks.
    dataset = ray.pipeline(make_columns, block_size=4 * BATCH_SIZE)
    dataset.context.op_resource_reservation_enabled = False
    return ray.measure(meter, dataset.iter_batches(batch_size=BATCH_SIZE, prefetch_batches=4))


WORKLOADS = [
    Workload(
        "jpeg",
        "500x375 JPEGs through one Pillow function, in batches of 64",
        rows=[
            Row("feedline", with_feedline),
            Row("dataloader", with_dataloader),
            Row("grain", with_grain),
            Row("ray", with_ray),
            Row("feedline", in_process, "in-process"),
        ],
        targets=[beats_best_peer(meter.unit, 0.97)],
    )
]
