"""A dispatcher and a worker on this machine, which end with the process that started them."""

import os
import threading
from typing import Self

from feedline import status
from feedline.children import Children
from feedline.client.options import world_size
from feedline.cores import usable_cores
from feedline.pipeline import checks
from feedline.pipeline.errors import ServiceError
from feedline.transport import credentials
from feedline.transport.limits import MAX_PROCESSES

_START_SECONDS = 60


class LocalCluster:
    """`workers` executor processes, by default one for each core. Its `address` takes loaders.

    >>> with LocalCluster(workers=1) as cluster:
    ...     list(Dataset.range(3).distribute(cluster.address))
    [0, 1, 2]
    """

    def __init__(self, workers: int | None = None) -> None:
        count = checks.optional_integer("workers", workers, 1, MAX_PROCESSES) or usable_cores()
        credentials.load_or_create()
        self._children = Children()
        try:
            self.address = self._children.start_dispatcher("127.0.0.1")
            self._children.start("worker", "--dispatcher", self.address, "--processes", str(count))
            status.wait_for_workers(self.address, 1, _START_SECONDS, lambda _: self._check())
        except BaseException:
            self.close()
            raise

    def _check(self) -> None:
        if self._children.any_ended():
            raise ServiceError("The local worker did not start. Its message is above.")

    def close(self) -> None:
        """Ends its processes, as leaving the `with` block does."""
        self._children.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_private: dict[int, LocalCluster] = {}
_private_lock = threading.Lock()


def private_address() -> str:
    """Of this process's own cluster, sized to its share of the cores among the local ranks."""
    with _private_lock:
        if os.getpid() not in _private:
            share = max(1, usable_cores() // world_size("LOCAL_WORLD_SIZE"))
            _private[os.getpid()] = LocalCluster(share)
        return _private[os.getpid()].address
