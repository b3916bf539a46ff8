"""What a consumer reports of itself: its latest passes, and its usage."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from feedline.client.shares import Steps
from feedline.client.statistics import Counts, Statistics
from feedline.protos.dispatcher_pb2 import ConsumerReport, PassReport
from feedline.protos.usage_pb2 import Usage

_REPORTED_PASSES = 8


@dataclass
class PassRecord:
    epoch: int
    steps: Steps
    taken: Callable[[], int]
    """How many steps the user has had."""
    finished: bool = False

    def freeze(self) -> None:
        """Lets go of the pass, which would keep its loader from being collected."""
        self.taken = functools.partial(int, self.taken())

    def report(self) -> PassReport:
        taken, origin = max(0, self.taken()), self.steps.origin
        position = origin + taken * self.steps.count
        return PassReport(
            epoch=self.epoch, start=origin, position=position, steps=taken, finished=self.finished
        )


class History:
    def __init__(self) -> None:
        self.statistics = Statistics()
        self._iterations = 0
        # Replaced, not changed, since another thread reports them.
        self._passes: tuple[int, tuple[PassRecord, ...]] = (0, ())
        """How many elements the user had in earlier passes, and the latest ones."""

    def add(self, record: PassRecord) -> None:
        earlier, latest = self._passes
        if len(latest) == _REPORTED_PASSES:
            earlier, latest = earlier + latest[0].taken(), latest[1:]
        self._iterations += 1
        self._passes = (earlier, (*latest, record))

    def delivered(self) -> int:
        earlier, latest = self._passes
        return earlier + sum(record.taken() for record in latest)

    def count(self, counts: Counts) -> None:
        self.statistics.add(counts, self.delivered)

    def usage(self) -> Usage:
        return self.statistics.usage(self.delivered())

    def report(self) -> ConsumerReport:
        passes = [record.report() for record in self._passes[1]]
        return ConsumerReport(iterations=self._iterations, passes=passes, usage=self.usage())
