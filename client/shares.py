"""Which of a job's positions a consumer takes: a rank's turn in each step, or what it claims."""

import contextlib
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from feedline.client.service import Service
from feedline.pipeline.passes import CLOSED
from feedline.protos.dispatcher_pb2 import ClaimRequest, Span

CLAIMED_SECONDS = 0.25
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
    def more(self, steps: int, total: int | None, *, urgent: bool) -> list[range]:
        """Spans of about that many steps, or none. Getting none when it is urgent is the end."""

    def limit(self, ahead: int, executors: int, lanes: int) -> int:
        return ahead

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Round the loader's own work, as opposed to the user's."""
        yield

    def handed(self, span: range) -> None:  # noqa: B027
        """The span's elements are on their way to the user."""

    def close(self) -> None:  # noqa: B027
        """The pass is over, whether or not it has read everything."""


class RankShare(Share):
    def __init__(self, steps: Steps, start: int) -> None:
        self._steps = steps
        self._next = start

    def more(self, steps: int, total: int | None, *, urgent: bool) -> list[range]:
        span = self._steps.clip(range(self._next, self._next + steps * self._steps.count), total)
        self._next += len(span)
        return [span] if span else []


class QueueShare(Share):
    """`delivered` says how many of the elements that were handed on have reached the user."""

    def __init__(self, service: Service, epoch: int, delivered: Callable[[], int]) -> None:
        self._service = service
        self._epoch = epoch
        self._delivered = delivered
        self._lock = threading.RLock()  # A pass may be closed while a prefetch thread reads it.
        self._unreported: deque[range] = deque()
        self._reported = 0
        self._dry = self._closed = False
        self._used = self._left_at = 0.0
        self._limit = self._last = 0
        self._horizon = CLAIMED_SECONDS

    def limit(self, ahead: int, executors: int, lanes: int) -> int:
        # A claim takes a read of every lane, so with many lanes it must last longer.
        self._horizon = max(CLAIMED_SECONDS * max(1, lanes / 16), self._service.claim_seconds)
        self._limit = min(ahead, max(2 * executors, int(self._used)))
        return self._limit

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        # Time spent waiting does not count, or a starved consumer would claim less and less.
        kept = math.exp((self._left_at - time.monotonic()) / self._horizon)
        self._used = self._used * kept + self._last
        yield
        self._left_at = time.monotonic()

    def handed(self, span: range) -> None:
        self._last = len(span)
        self._unreported.append(span)

    def more(self, steps: int, total: int | None, *, urgent: bool) -> list[range]:
        # Few large claims; and once there is nothing, another only just before ending.
        if not urgent and (self._dry or 2 * steps < self._limit):
            return []
        spans = self._service.wait(self._claim(ClaimRequest(count=steps, end=total)))
        self._dry = not spans
        return [range(span.start, span.stop) for span in spans]

    def close(self) -> None:
        self._claim(ClaimRequest(hand_back=True))

    def _claim(self, request: ClaimRequest) -> Future[Sequence[Span]]:
        with self._lock:
            if self._closed:
                raise ValueError(CLOSED)
            self._closed, request.epoch = request.hand_back, self._epoch
            while (count := self._delivered() - self._reported) > 0 and self._unreported:
                span = self._unreported.popleft()
                request.delivered.add(start=span.start, stop=span[:count].stop)
                self._reported += len(span[:count])
                if span[count:]:
                    self._unreported.appendleft(span[count:])
            return self._service.claim(request)
