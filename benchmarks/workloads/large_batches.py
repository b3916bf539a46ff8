"""Batches that cost little to make, so that moving them to the trainer is the work."""

import math
import mmap
import multiprocessing
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from measure import Meter
from systems import ENDLESS, dataloader, feedline, grain, ray, tf_data
from workload import Figures, Row, Target, Workload, beats_best_peer, ratio

SHAPE = (64, 224, 224, 3)
# A constant would shrink twentyfold under tf.data service's default compression. Pixels do not.
NOISE = np.random.default_rng(0).integers(256, size=(1, *SHAPE[1:]), dtype=np.uint8)


def make_batch(index: int) -> np.ndarray:
    return (NOISE + np.uint8(index % 256)).repeat(SHAPE[0], axis=0)


def touch_pages(batches: Iterable[Any]) -> Iterator[int]:
    """Shared memory that is mapped but never read would otherwise count as delivered."""
    for batch in batches:
        yield np.asarray(batch).reshape(-1)[:: mmap.PAGESIZE].sum()


meter = Meter("GB/s", per_element=math.prod(SHAPE) / 1e9, trainer=touch_pages)


def with_feedline(**options: Any) -> Figures:
    return meter(feedline.loader(feedline.pipeline(make_batch), **options))


def in_process() -> Figures:
    return meter(nullcontext(feedline.pipeline(make_batch)))


def with_dataloader() -> Figures:
    return meter(dataloader.loader(make_batch))  # Deeper prefetching gains nothing.


def with_grain() -> Figures:
    return meter(grain.loader(make_batch))


def with_ray() -> Figures:
    def make_columns(indices: list[int]) -> dict[str, np.ndarray]:
        return {"image": np.concatenate([make_batch(index) for index in indices])}

    # Each block costs a task, so a block is as many batches as fit before Ray would split it.
    batches = ray.pipeline(make_columns, block_size=12).iter_batches(batch_size=SHAPE[0])
    return ray.measure(meter, (batch["image"] for batch in batches))


def with_tf_data(**options: Any) -> Figures:
    import tensorflow as tf

    def make(index: Any) -> Any:  # Several times quicker than tile or concat.
        return tf.broadcast_to(NOISE + tf.cast(index, tf.uint8), SHAPE)

    dataset = tf.data.Dataset.range(ENDLESS).map(make)
    return meter(tf_data.loader(dataset, **options))


def with_raw_socket() -> Figures:
    """One process sends the same batch again and again, and this one receives it into one array."""
    batch = make_batch(0)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def send() -> None:
            sender = socket.create_connection(server.getsockname())
            while True:
                sender.sendall(batch)

        multiprocessing.get_context("fork").Process(target=send, daemon=True).start()
        receiver, _ = server.accept()
    return meter(
        nullcontext(refilled(batch, partial(receiver.recv_into, flags=socket.MSG_WAITALL)))
    )


def with_memcpy() -> Figures:
    return meter(nullcontext(refilled(make_batch(0), partial(np.copyto, src=make_batch(1)))))


def refilled(batch: np.ndarray, fill: Callable[[np.ndarray], Any]) -> Iterator[np.ndarray]:
    while True:
        fill(batch)
        yield batch


WORKLOADS = [
    Workload(
        "large-batches",
        "9.6 MB uint8 batches; the trainer touches every page",
        rows=[
            Row("feedline", with_feedline),
            Row("dataloader", with_dataloader),
            Row("grain", with_grain),
            Row("ray", with_ray),
            Row("tf.data", with_tf_data),
            Row("feedline", partial(with_feedline, data_transfer_protocol="tcp"), "tcp"),
            Row("feedline", partial(with_feedline, data_transfer_protocol="grpc"), "grpc"),
            Row("feedline", in_process, "in-process"),
            Row("tf.data", partial(with_tf_data, compression="AUTO"), "default"),
            Row("python", with_raw_socket, "raw socket"),
            Row("python", with_memcpy, "memcpy"),
        ],
        targets=[
            beats_best_peer(meter.unit, 3),
            Target("tcp / tf.data", ratio(meter.unit, "feedline tcp", "tf.data"), at_least=2),
            Target(
                "grpc / tf.data default",
                ratio(meter.unit, "feedline grpc", "tf.data default"),
                at_least=1,
            ),
        ],
    )
]
