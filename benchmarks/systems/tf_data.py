"""tf.data and its service.

The service's workers run TensorFlow graphs and cannot call a Python function, so its side of a
workload is written in TensorFlow ops. Its servers have no option to listen on loopback alone.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from systems import WORKERS
from systems.server import Server, serve

# Without sharding, workers do not ask the dispatcher for each index. Each then makes its own copy
# of the data, which is no less work for an element.
UNSHARDED = {"processing_mode": "parallel_epochs", "max_outstanding_requests": 16}

WORKER_PROGRAM = """
import sys
import tensorflow as tf

service = tf.data.experimental.service
server = service.WorkerServer(service.WorkerConfig(sys.argv[1], "localhost:%port%"))
print("worker is ready", flush=True)
server.join()
"""


def dataset_class() -> Any:
    import tensorflow as tf

    return tf.data.Dataset


def full(length: Any, value: Any) -> Any:
    import tensorflow as tf

    return tf.fill([length], value)


def length(tensor: Any) -> Any:
    import tensorflow as tf

    return tf.shape(tensor)[0]


def reader(form: str) -> Any:
    import tensorflow as tf

    return {"text": tf.data.TextLineDataset, "tfrecord": tf.data.TFRecordDataset}[form]


@contextmanager
def dispatcher() -> Iterator[str]:
    import tensorflow as tf

    server = tf.data.experimental.service.DispatchServer()
    yield server.target.removeprefix("grpc://")


def worker(address: str) -> Server:
    return serve(["-c", WORKER_PROGRAM, address], until=lambda output: "worker is ready" in output)


@contextmanager
def cluster() -> Iterator[str]:
    with dispatcher() as address, ExitStack() as stack:
        with ThreadPoolExecutor() as pool:  # Each takes seconds to start.
            list(pool.map(stack.enter_context, [worker(address) for _ in range(WORKERS)]))
        yield address


def distribute(dataset: Any, address: str, **options: Any) -> Any:
    # The public `distribute` is this function without `task_refresh_interval_hint_ms`.
    from tensorflow.python.data.experimental.ops.data_service_ops import _distribute

    # Compression, which is on by default, has nothing to save on one host.
    options = {"processing_mode": "distributed_epoch", "compression": None} | options
    return dataset.apply(_distribute(service=address, **options))


@contextmanager
def loader(dataset: Any, **options: Any) -> Iterator[Any]:
    with cluster() as address:
        yield distribute(dataset, address, **options)
