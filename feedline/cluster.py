"""A dispatcher and a worker on this machine, which end with the process that started them."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from typing import Self

from feedline import status
from feedline.client.options import world_size
from feedline.cores import usable_cores
from feedline.pipeline import checks
from feedline.pipeline.errors import ServiceError
from feedline.transport import credentials

MAX_PROCESSES = 1024
_START_SECONDS = 60
_STOP_SECONDS = 3


class LocalCluster:
    """`workers` executor processes, by default one for each core. Its `address` takes loaders.

    >>> with LocalCluster(workers=1) as cluster:
    ...     list(Dataset.range(3).distribute(cluster.address))
    [0, 1, 2]
    """

    def __init__(self, workers: int | None = None) -> None:
        count = checks.optional_integer("workers", workers, 1, MAX_PROCESSES) or usable_cores()
        credentials.load_or_create()
        self._children: list[tuple[subprocess.Popen[bytes], int]] = []
        self._stop = weakref.finalize(self, _stop, self._children, os.getpid())
        try:
            self.address = self._start_dispatcher()
            self._start("worker", "--dispatcher", self.address, "--processes", str(count))
            status.wait_for_workers(self.address, 1, _START_SECONDS, lambda _: self._check())
        except BaseException:
            self.close()
            raise

    def _start(self, *arguments: str, passed: tuple[int, ...] = ()) -> None:
        theirs, ours = os.pipe()
        command = [sys.executable, "-P", "-m", "feedline", *arguments, "--quiet"]
        child = subprocess.Popen(
            [*command, "--lifeline", str(theirs)],
            stdin=subprocess.DEVNULL,
            pass_fds=(theirs, *passed),
            start_new_session=True,  # Ctrl-C is for the trainer, which may go on after it.
        )
        os.close(theirs)
        self._children.append((child, ours))

    def _start_dispatcher(self) -> str:
        ours, theirs = os.pipe()
        with open(ours) as pipe:
            self._start(
                "dispatcher", "--port", "0", "--address-file", f"/dev/fd/{theirs}", passed=(theirs,)
            )
            os.close(theirs)
            if address := pipe.readline().strip():
                return address
        raise ServiceError("The local dispatcher did not start. Its message is above.")

    def _check(self) -> None:
        if any(child.poll() is not None for child, _ in self._children):
            raise ServiceError("The local worker did not start. Its message is above.")

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop(children: list[tuple[subprocess.Popen[bytes], int]], pid: int) -> None:
    if os.getpid() != pid:  # A forked child must not stop its parent's cluster.
        return
    for child, lifeline in reversed(children):
        child.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
        child.kill()
        child.wait()
        os.close(lifeline)


_private: dict[int, LocalCluster] = {}
_private_lock = threading.Lock()


def private_address() -> str:
    """Of this process's own cluster, sized to its share of the cores among the local ranks."""
    with _private_lock:
        if os.getpid() not in _private:
            share = max(1, usable_cores() // world_size("LOCAL_WORLD_SIZE"))
            _private[os.getpid()] = LocalCluster(share)
        return _private[os.getpid()].address
