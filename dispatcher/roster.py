"""The workers that are present, and which of their executors each consumer may use."""

import itertools
from typing import NamedTuple

from feedline.protos.dispatcher_pb2 import ExecutorInfo, Refresh, WorkerReport

_serials = itertools.count()


class Target(NamedTuple):
    """Which workers a consumer asks for."""

    tags: tuple[str, ...]
    host: str | None

    def admits(self, worker: WorkerReport) -> bool:
        return self.host in (None, worker.host) and all(tag in worker.tags for tag in self.tags)


class Listing:
    """The executors of one target at one time. All consumers with that target share it."""

    def __init__(self, executors: dict[str, ExecutorInfo]) -> None:
        self.executors = executors
        self._serial = next(_serials)
        self._changes = {self._serial: Refresh()}

    def since(self, earlier: "Listing") -> Refresh:
        """Who has joined and left. It is worked out once, however many consumers ask."""
        if earlier._serial not in self._changes:
            now, then = self.executors, earlier.executors
            self._changes[earlier._serial] = Refresh(
                joined=[executor for name, executor in now.items() if name not in then],
                left=[name for name in then if name not in now],
            )
        return self._changes[earlier._serial]


class Roster:
    def __init__(self) -> None:
        self.workers: dict[str, WorkerReport] = {}
        self.executors = 0
        self._connections: dict[str, int] = {}
        self._listings: dict[Target, Listing] = {}

    def attend(self, report: WorkerReport, connection: int) -> None:
        earlier = self.workers.get(report.id, WorkerReport())
        self.workers[report.id], self._connections[report.id] = report, connection
        self.executors += len(report.executors) - len(earlier.executors)
        self._listings.clear()

    def depart(self, worker_id: str, connection: int) -> bool:
        """A connection that has been replaced may be found dead long after, and changes nothing."""
        if self._connections.get(worker_id) != connection:
            return False
        del self._connections[worker_id]
        self.executors -= len(self.workers.pop(worker_id).executors)
        self._listings.clear()
        return True

    def listing(self, target: Target) -> Listing:
        if target not in self._listings:
            workers = filter(target.admits, self.workers.values())
            self._listings[target] = Listing({e.id: e for each in workers for e in each.executors})
        return self._listings[target]
