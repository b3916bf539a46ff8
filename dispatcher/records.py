"""What the dispatcher knows. The journal keeps every field that is not marked as volatile."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from feedline.protos.dispatcher_pb2 import PassReport, WorkerReport
from feedline.protos.usage_pb2 import Outlook, Usage

Spans = list[list[int]]
"""Pairs of start and stop."""


def volatile(**default: Any) -> Any:
    """A field that workers and consumers report again after a restart."""
    return field(init=False, compare=False, **default)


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
    seats: set[tuple[str, int]] = volatile(default_factory=set)
    """Every trainer and index that has joined."""
    error: str = volatile(default="")
    empty_since: float = volatile(default=0.0)
    placed_at: float = volatile(default=0.0)
    departed: Usage = volatile(default_factory=Usage)
    """The totals of the consumers that have left."""
    outlook: Outlook = volatile(default_factory=Outlook)
    executors: int = volatile(default=0)
    """How many it may use."""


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


@dataclass
class Queue:
    """One iteration of a first-come job."""

    id: str
    job: str
    epoch: int
    next: int = 0
    end: int | None = None
    returned: Spans = field(default_factory=list)


@dataclass
class Worker:
    report: WorkerReport
    connection: int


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
