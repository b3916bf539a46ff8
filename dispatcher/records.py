"""What the dispatcher knows. The journal keeps every field that is not marked as volatile."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from feedline.dispatcher.roster import Listing, Target
from feedline.protos.dispatcher_pb2 import JoinRequest, PassReport
from feedline.protos.usage_pb2 import Outlook, Usage

Spans = list[list[int]]
"""Pairs of start and stop."""
Mark = tuple[str, str, int, int]
"""Something that a rank did: its trainer, "read" or "left", and the pass's epoch and start."""


def volatile(**default: Any) -> Any:
    """A field that workers and consumers report again after a restart."""
    return field(init=False, compare=False, **default)


@dataclass(frozen=True, eq=False)
class View:
    """What a job's consumers with one target are told."""

    listing: Listing
    tasks: list[str]
    seats: dict[str, int] | None
    """For each consumer, which part of the executors is its own. None where its index says so."""


@dataclass
class Dataset:
    id: str
    digest: str
    fingerprint: str
    plan: str
    kept: bool
    used_at: float = volatile(default=0.0)


@dataclass
class Job:
    id: str
    name: str
    dataset: str
    fingerprint: str
    signature: str
    mode: str
    lanes: int
    block_length: int
    sharded: bool
    indexed: bool
    replaced: bool = False
    """Its name has started afresh."""
    forgotten_epochs: int = 0
    """Queues of the epochs before this one are no longer kept, and count as empty."""
    crashes: dict[str, list[str]] = field(default_factory=dict)
    """For each call of user code, the executors that died in it."""
    consumers: dict[str, "Consumer"] = volatile(default_factory=dict)
    queues: dict[int, "Queue"] = volatile(default_factory=dict)
    tasks: list[str] = volatile(default_factory=list)
    costs: dict[str, float] = volatile(default_factory=dict)
    views: dict[Target, View] = volatile(default_factory=dict)
    ranks: Counter[tuple[str, int]] = volatile(default_factory=Counter)
    """For every trainer and index that has joined, how many consumers have it now."""
    twins: int = volatile(default=0)
    """How many ranks have the index of an earlier one."""
    witnesses: dict[Mark, "Consumer"] = volatile(default_factory=dict)
    """For each mark, the rank that others are most likely to be at odds with."""
    starters: dict[str, "Consumer"] = volatile(default_factory=dict)
    """For each trainer, an original rank that has begun to read."""
    slowdown: float = volatile(default=1.0)
    """How many times less often than usual its consumers report."""
    gathering: float = volatile(default=0.0)
    """The least time between two of their refreshes."""
    error: str = volatile(default="")
    empty_since: float = volatile(default=0.0)
    placed_at: float = volatile(default=0.0)
    settled_at: float = volatile(default=-math.inf)
    departed: Usage = volatile(default_factory=Usage)
    """The totals of the consumers that have left."""
    outlook: Outlook = volatile(default_factory=Outlook)
    executors: int = volatile(default=0)
    """How many it may use."""

    def add(self, consumer: "Consumer") -> None:
        self.consumers[consumer.id] = consumer
        if self.mode == "ranks" or consumer.count > 1:
            self.twins += self.mode == "ranks" and self.ranks[consumer.rank] > 0
            self.ranks[consumer.rank] += 1

    def remove(self, consumer: "Consumer") -> None:
        del self.consumers[consumer.id]
        if consumer.rank in self.ranks:
            self.ranks[consumer.rank] -= 1
            self.twins -= self.mode == "ranks" and self.ranks[consumer.rank] > 0


@dataclass
class Consumer:
    id: str
    job: str
    index: int
    count: int
    last_step: str
    trainer: str
    host: str
    tags: list[str]
    local_only: bool
    sequence: int = 0
    granted: Spans = field(default_factory=list)
    """The reply to the claim with that sequence number."""
    held: dict[str, Spans] = field(default_factory=dict)
    """By epoch, what it has claimed and not reported as delivered."""
    connections: int = volatile(default=0)
    awaited_until: float = volatile(default=0.0)
    """Once disconnected, it holds the job's name until then,"""
    expires_at: float = volatile(default=0.0)
    """and its place until then."""
    original: bool = volatile(default=False)
    """The first with its index, and not a rank that came back by itself."""
    iterations: int = volatile(default=0)
    passes: list[PassReport] = volatile(default_factory=list)
    usage: Usage = volatile(default_factory=Usage)
    first_pass: tuple[int, int] | None = volatile(default=None)
    marks: dict[Mark, int] = volatile(default_factory=dict)
    """With the steps that it had taken."""

    @property
    def rank(self) -> tuple[str, int]:
        return self.trainer, self.index

    @property
    def target(self) -> Target:
        return target_of(self)


def target_of(consumer: Consumer | JoinRequest) -> Target:
    return Target(tuple(consumer.tags), consumer.host if consumer.local_only else None)


@dataclass
class Queue:
    """One iteration of a first-come job."""

    id: str
    job: str
    epoch: int
    next: int = 0
    end: int | None = None
    returned: Spans = field(default_factory=list)


Record = Dataset | Job | Consumer | Queue
KINDS: dict[str, type[Record]] = {
    "dataset": Dataset,
    "job": Job,
    "consumer": Consumer,
    "queue": Queue,
}


def key_of(record: Record) -> tuple[str, str]:
    return type(record).__name__.lower(), record.id


def durable_fields(record: Record) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.init}


class Refusal(Exception):
    """A request that contradicts what the dispatcher has. Nothing was changed."""


class Unknown(Refusal):
    """It names a dataset or consumer that the dispatcher does not have."""


class NotYet(Refusal):
    """The same request may succeed in a moment."""
