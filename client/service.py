"""What a loader needs of a service, whether that is a cluster or runs inline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from feedline.pipeline.planner import Layout
from feedline.protos.dispatcher_pb2 import ClaimRequest, ConsumerReport, PassReport, Span
from feedline.protos.executor_pb2 import Read, Reply
from feedline.protos.usage_pb2 import Outlook
from feedline.transport.codec import Decoded

T = TypeVar("T")


@dataclass
class Delivery:
    reply: Reply
    open: Callable[[], Decoded]
    """Unpickles the elements."""
    address: str = ""


@dataclass(eq=False)
class Ticket:
    """An outstanding read."""

    read: Read
    task: int | None
    """The lane or stripe whose executor should answer, or None for the least busy one."""
    seconds: float
    """How long it should take to compute."""
    future: Future[Delivery] = field(default_factory=Future)
    serial: int = 0
    losses: int = 0


Reporter = Callable[[], ConsumerReport]
"""Gives a consumer's passes and usage."""


class Service(ABC):
    """Called from the trainer's threads."""

    executors: int = 1
    outlook = Outlook()
    claim_seconds = 0.0
    """How long a claim must last, for the dispatcher to keep up with a large queue."""
    stripes: Sequence[int] = ()
    """If consumers of an indexed job share a cache: the executor of each position, modulo."""

    @abstractmethod
    def join(self, layout: Layout, reporter: Reporter) -> tuple[int, PassReport | None]:
        """Returns the number of lanes, and where the furthest other trainer is."""

    @abstractmethod
    def submit(self, tickets: list[Ticket]) -> None: ...

    @abstractmethod
    def claim(self, request: ClaimRequest) -> Future[Sequence[Span]]:
        """Never blocks, and keeps claims in order."""

    @abstractmethod
    def wait(self, future: Future[T]) -> T:
        """The result. A long wait is logged, and one for what is out of reach ends."""

    @abstractmethod
    def close(self) -> None: ...

    def check_ranks(self, *, ask: bool) -> None:  # noqa: B027
        """Raises if the ranks have fallen out of step. `ask` reports this one's place first."""

    def carriers(self) -> list[str]:
        return []
