"""Which of a job's positions a consumer takes: a rank's turn in each step, or what it claims."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from feedline.client.service import Service
from feedline.protos.dispatcher_pb2 import ClaimRequest, Span

_CLAIMED_SECONDS = 0.25
"""A queue's consumer claims what it will use in this time, and leaves the rest to others."""


@dataclass(frozen=True)
class Steps:
    """Steps of `count` positions from `origin` on, of which this rank takes the one at `index`."""

    origin: int = 0
    index: int = 0
    count: int = 1
    last_step: str | None = None

    def end(self, total: int) -> int:
        """The position after the last step."""
        total = max(total, self.origin)
        return total - (total - self.origin) % self.count * (self.last_step == "drop")

    def clip(self, span: range, total: int | None) -> range:
        return span if total is None else range(span.start, min(span.stop, self.end(total)))

    def mine(self, span: range) -> tuple[range, int | None]:
        """This rank's positions in a clipped span, and the one it pads the last step with."""
        short = len(span) % self.count
        pads = self.last_step == "pad" and 0 < short <= self.index
        return span[self.index :: self.count], span[-short:][self.index % short] if pads else None


class Share(ABC):
    @abstractmethod
    def more(self, steps: int, total: int | None, unread: list[range]) -> list[range]:
        """Spans of about that many steps; none at the end. `unread` is what it gave before."""

    def limit(self, ahead: int, executors: int) -> int:
        return ahead

    def handed(self, span: range) -> None:  # noqa: B027
        """The span's elements are on their way to the user."""

    def close(self, unread: list[range]) -> None:  # noqa: B027
        """The pass is over, whether or not it has read everything."""


class RankShare(Share):
    def __init__(self, steps: Steps, start: int) -> None:
        self._steps = steps
        self._next = start

    def more(self, steps: int, total: int | None, unread: list[range]) -> list[range]:
        span = self._steps.clip(range(self._next, self._next + steps * self._steps.count), total)
        self._next += len(span)
        return [span] if span else []


class QueueShare(Share):
    """`undelivered` says how many of the elements handed on have not reached the user yet."""

    def __init__(self, service: Service, epoch: int, undelivered: Callable[[], int]) -> None:
        self._service = service
        self._epoch = epoch
        self._undelivered = undelivered
        self._handed: list[range] = []
        self._dry = False
        self._used = 1.0
        self._used_at = time.monotonic()

    def limit(self, ahead: int, executors: int) -> int:
        return min(ahead, max(2 * executors, int(self._used)))

    def handed(self, span: range) -> None:
        now = time.monotonic()
        # The elements of the last span have been used since it was handed on.
        last = len(self._handed[-1]) if self._handed else 0
        self._used = self._used * math.exp((self._used_at - now) / _CLAIMED_SECONDS) + last
        self._used_at = now
        self._handed = [*_last(self._handed, self._undelivered()), span]

    def more(self, steps: int, total: int | None, unread: list[range]) -> list[range]:
        if self._dry and unread:  # Ask again, for what others hand back, only before ending.
            return []
        request = self._request(unread)
        request.count = steps
        if total is not None:
            request.end = total
        spans = self._service.wait(self._service.claim(request))
        self._dry = not spans
        return [range(span.start, span.stop) for span in spans]

    def close(self, unread: list[range]) -> None:
        request = self._request(unread)
        request.hand_back = True
        self._service.claim(request)

    def _request(self, unread: list[range]) -> ClaimRequest:
        held = [*_last(self._handed, self._undelivered()), *unread]
        spans = [Span(start=span.start, stop=span.stop) for span in held if span]
        return ClaimRequest(epoch=self._epoch, undelivered=spans)


def _last(spans: list[range], count: int) -> list[range]:
    """The last `count` positions of the spans."""
    kept: list[range] = []
    for span in reversed(spans):
        if count > 0:
            kept.insert(0, span[-count:])
        count -= len(span)
    return kept
