"""JPEGs through one costly function for all, and through each system's own.

With one function, the best a loader can do is add nothing to it. tf.data service has no row there,
because its workers cannot call Pillow. Of the peers, it alone has image functions of its own.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import photos
from measure import Meter
from photos import BATCH_SIZE, DECODED_SIZE
from systems import dataloader, feedline, grain, ray, tf_data
from workload import Figures, Row, Workload, beats_best_peer

# As in `feedline.images`. tf.data is quickest with these, its fused op, and no antialiasing.
FAST_DECODING = {"fancy_upscaling": False, "dct_method": "INTEGER_FAST"}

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


def with_feedline_images() -> Figures:
    from feedline.images import random_resized_crop

    files = feedline.dataset_class().from_sequence(photos.paths()).repeat()
    crops = files.random_map(random_resized_crop(DECODED_SIZE))
    return meter(feedline.loader(crops.batch(BATCH_SIZE)))


def with_tf_image(antialias: bool = False, **decoding: Any) -> Figures:
    import tensorflow as tf

    from feedline.images import random_resized_crop

    # Drawn beforehand, so that both crop alike: TensorFlow's own draws are a seventh smaller.
    paths, draw, rng = photos.paths() * 20, random_resized_crop(1).box, np.random.default_rng(0)
    boxes = [draw(photos.WIDTH, photos.HEIGHT, rng) for _ in paths]
    windows = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]

    def crop(path: Any, window: Any) -> Any:
        data = tf.io.read_file(path)
        image = tf.image.decode_and_crop_jpeg(data, window, channels=3, **decoding)
        return tf.cast(tf.image.resize(image, DECODED_SIZE, antialias=antialias), tf.uint8)

    files = tf.data.Dataset.from_tensor_slices((paths, windows)).repeat()
    return meter(tf_data.loader(files.map(crop).batch(BATCH_SIZE), **tf_data.UNSHARDED))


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
    ),
    Workload(
        "jpeg-crops",
        "the same JPEGs decoded, cropped at random and resized by each system's own functions",
        rows=[
            Row("feedline", with_feedline_images),
            Row("tf.data", partial(with_tf_image, **FAST_DECODING)),
            Row("tf.data", with_tf_image, "default"),
            Row("tf.data", partial(with_tf_image, True, **FAST_DECODING), "antialiased"),
        ],
        targets=[beats_best_peer(meter.unit, 1.6)],
    ),
]
