"""A pool of workers on an existing Ray cluster. Ray places and restarts them; each is an actor."""

import contextlib
import logging
import os
import subprocess
import threading
import time
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray

from feedline import status
from feedline.children import Children
from feedline.pipeline import checks
from feedline.pipeline.errors import ServiceError
from feedline.transport import addresses, credentials, memfd
from feedline.transport.limits import MAX_PROCESSES
from feedline.worker.settings import DRAIN_SECONDS

__all__ = ["WorkerPool"]

MAX_WORKERS = 10_000
_log = logging.getLogger("feedline")
_POLL_SECONDS = 0.1
_NOTICE_SECONDS = 15
_CLOSE_SECONDS = 3


class WorkerPool:
    """`workers` Ray actors that each reserve `processes` CPUs and run as many executors.

    They join `dispatcher`, or else one that the pool runs on this node; either is the pool's
    `address`. `flags` go to `feedline worker`, and `actor_options` to Ray's `options()`. Nothing
    that the pool starts outlives it or this process.

    >>> with WorkerPool(workers=1) as pool:  # After ray.init().
    ...     list(Dataset.range(3).distribute(pool.address))
    [0, 1, 2]
    """

    def __init__(
        self,
        workers: int,
        *,
        processes: int = 1,
        dispatcher: str | None = None,
        flags: Sequence[str] = (),
        actor_options: Mapping[str, Any] | None = None,
        timeout: float = 600,
    ) -> None:
        checks.integer("workers", workers, 0, MAX_WORKERS)
        self._processes = checks.integer("processes", processes, 1, MAX_PROCESSES)
        if isinstance(flags, str):
            raise TypeError(f"flags must be a list of strings, such as {flags.split()}.")
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._actor_class = _actor_class(self._processes, actor_options or {})
        if not ray.is_initialized():  # Ray would quietly start a new cluster on this machine.
            raise ServiceError("Not connected to a Ray cluster. Call ray.init() first.")
        self._flags = list(map(str, flags))
        self._timeout = timeout
        self._members: list[_Member] = []
        self._children = Children()
        self._abandon = weakref.finalize(self, _kill, self._members, os.getpid())
        try:
            if dispatcher is None:
                self._key = credentials.load_or_create()
                self.address = self._children.start_dispatcher(ray.util.get_node_ip_address())
            else:
                self.address = _reachable_from_nodes(dispatcher)
                self._key = credentials.load()
            self.resize(workers)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        """How many workers the pool has asked Ray for."""
        return len(self._members)

    def resize(self, workers: int, *, wait: bool = True) -> None:
        """Adds or drains workers, and with `wait` returns once all that remain have joined.

        After a timeout, Ray goes on looking for room for those that have not.
        """
        count = checks.integer("workers", workers, 0, MAX_WORKERS)
        if not self._abandon.alive:
            raise ServiceError("This pool is closed. Make a new one.")
        self._raise_failure()
        if count < self.size:
            absent = self._absent()
            self._remove(absent[: self.size - count], 0)
            self._remove(self._members[count:], DRAIN_SECONDS + _CLOSE_SECONDS)
        while self.size < count:
            self._members.append(self._new_member())
        if wait:
            self._wait_until_joined()

    def _new_member(self) -> "_Member":
        actor, tag = self._actor_class.remote(), f"ray-{uuid.uuid4().hex[:12]}"
        flags = ["--dispatcher", self.address, "--processes", str(self._processes), "--tag", tag]
        # Ray would keep a constructor's arguments in its store. A call's go to the actor alone.
        key = self._key.private + self._key.certificate
        return _Member(actor, tag, actor.serve.remote(key, [*flags, *self._flags]))

    def _absent(self) -> list["_Member"]:
        workers = status.fetch(self.address, max(self._timeout, _NOTICE_SECONDS))["workers"]
        tags = {tag for worker in workers for tag in worker["tags"]}
        return [member for member in self._members if member.tag not in tags]

    def _wait_until_joined(self) -> None:
        began, noticed = time.monotonic(), False
        while absent := len(self._absent()):
            self._raise_failure()
            waited = time.monotonic() - began
            if waited > self._timeout:
                raise ServiceError(
                    f"Gave up after {self._timeout:g} s of waiting for {self._shortfall(absent)}"
                )
            if waited > _NOTICE_SECONDS and not noticed:
                noticed = True
                _log.warning("Waiting for %s", self._shortfall(absent))
            time.sleep(_POLL_SECONDS)

    def _shortfall(self, absent: int) -> str:
        free = ray.available_resources().get("CPU", 0)
        return (
            f"{absent} of {self.size} workers. Each needs {self._processes} CPUs on one node and "
            f"a route to {self.address}; the Ray cluster has {free:g} CPUs free."
        )

    def _raise_failure(self) -> None:
        """Workers that have exited leave the pool: trying again would not help them."""
        ended, _ = ray.wait([m.serving for m in self._members], num_returns=self.size, timeout=0)
        self._remove([member for member in self._members if member.serving in ended], 0)
        try:
            code = max(ray.get(ended), default=0)
        except ray.exceptions.RayError as error:
            raise ServiceError(f"Ray cannot run a worker's actor: {error}") from None
        if code:
            raise ServiceError(f"A worker exited with code {code}. Its actor's log says why.")

    def _remove(self, leaving: list["_Member"], drain_seconds: float) -> None:
        try:
            if leaving and drain_seconds:
                for member in leaving:
                    member.actor.drain.remote()
                calls = [member.serving for member in leaving]
                ray.wait(calls, num_returns=len(calls), timeout=drain_seconds)
        finally:
            for member in leaving:
                self._members.remove(member)
                ray.kill(member.actor)

    def close(self) -> None:
        """Ends the workers, and the dispatcher if it is the pool's own."""
        try:
            if ray.is_initialized():
                self._remove(self._members[:], _CLOSE_SECONDS)
        finally:
            self._abandon()
            self._children.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(eq=False)
class _Member:
    actor: Any
    tag: str
    """Picks out its worker in the dispatcher's status, also after a restart."""
    serving: Any
    """The call of `serve`, which Ray makes again each time that it restarts the actor."""


def _kill(members: list[_Member], pid: int) -> None:
    """An actor with a call in progress would outlive its handle, though not its driver."""
    if os.getpid() == pid and ray.is_initialized():
        for member in members:
            ray.kill(member.actor)
    members.clear()


def _actor_class(processes: int, options: Mapping[str, Any]) -> Any:
    fixed = {
        "num_cpus": processes,
        "lifetime": "non_detached",
        "max_restarts": -1,
        "max_task_retries": -1,
        "max_concurrency": 2,  # So that `drain` gets in while `serve` runs.
    }
    if taken := sorted(options.keys() & fixed.keys()):
        raise ValueError(f"The pool sets {taken[0]} itself. Take it out of actor_options.")
    return ray.remote(**fixed, **options)(FeedlineWorker)


def _reachable_from_nodes(dispatcher: str) -> str:
    hosts = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    if addresses.is_loopback(addresses.split(dispatcher)[0]) and len(hosts) > 1:
        raise ServiceError(
            f"Other Ray nodes cannot reach a dispatcher at {dispatcher}. Start it with "
            "--host 0.0.0.0, and pass its machine's name."
        )
    return addresses.normal(dispatcher)


class FeedlineWorker:
    """The actor, under the name that Ray shows. Its worker ends with it, however it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._draining = False
        self._worker: subprocess.Popen[bytes] | None = None

    def serve(self, key: bytes, flags: list[str]) -> int:
        """Runs the worker, again whenever it is killed. Returns its exit code."""
        # A file in memory, with no name in any folder: not even SIGKILL leaves the key behind.
        with open(memfd.create("feedline-key"), "wb", buffering=0) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(key)
            os.environ["FEEDLINE_CREDENTIALS"] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            os.environ["OMP_NUM_THREADS"] = "1"  # Ray sets the actor's CPUs; an executor has one.
            code = -1
            while code < 0:
                code = self._run(["--host", ray.util.get_node_ip_address(), *flags])
        return code

    def _run(self, flags: list[str]) -> int:
        children = Children()
        with self._lock:
            if self._draining:
                return 0
            self._worker = children.start("worker", *flags)
        with contextlib.closing(children):
            return self._worker.wait()

    def drain(self) -> None:
        with self._lock:
            self._draining = True
            if self._worker:
                self._worker.terminate()
