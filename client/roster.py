"""The executors that a consumer may use, and the few of them that it connects to."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from feedline.pipeline import keys
from feedline.protos.dispatcher_pb2 import ExecutorInfo, Refresh

FEW = 16
"""With no more executors than this, all are kept connected. No share is smaller."""
_OVERLAP = 4
"""A share is at least this many times a fair one, so that a busy consumer can use an idle one's."""


class Health(Protocol):
    """Of a connection. One that is still being made for the first time is neither."""

    @property
    def ready(self) -> bool: ...

    @property
    def failing(self) -> bool: ...


@dataclass(frozen=True)
class Roster:
    executors: Mapping[str, ExecutorInfo] = field(default_factory=dict)
    tasks: Sequence[str] = ()
    seat: int = 0
    seats: int = 1

    def after(self, refresh: Refresh) -> "Roster":
        executors = {**self.executors, **{each.id: each for each in refresh.joined}}
        for name in refresh.left:
            del executors[name]
        tasks = [*self.tasks, *[""] * refresh.tasks][: refresh.tasks]
        for task, name in refresh.moved.items():
            tasks[task] = name
        roster = Roster(executors, tasks, refresh.seat, refresh.seats)
        return self if roster == self else roster

    def wanted(self, links: Mapping[str, Health], host: str | None) -> list[str]:
        """Whom to be connected to, given how that has gone so far. `host`'s are preferred."""
        if len(self.executors) <= FEW:
            return list(self.executors)
        if self.tasks:
            # Another owner can take over a task at once. A sole owner has one standing by.
            count, tasks = 1 + (len(self._owners) == 1), range(len(self.tasks))
            names = [name for task in tasks for name in _enough(self._heirs(task), count, links)]
        else:
            names = [name for name, each in self.executors.items() if each.host == host]
            start, stop = self._share()
            names += _enough(self._ring_from(start), stop - start, links)
        return list(dict.fromkeys(names))

    def width(self, host: str | None) -> int:
        """How many executors a consumer reads from, without those that stand by or stand in."""
        owners = self._owners if len(self.executors) > FEW else None
        return max(1, len(owners or self.wanted({}, host)))

    def owner(self, task: int, links: Mapping[str, Health]) -> str | None:
        """The task's own executor, or else the one that every consumer would pick instead."""
        sound = (name for name in self._heirs(task) if not (name in links and links[name].failing))
        return next(sound, None)

    def _heirs(self, task: int) -> Iterator[str]:
        """Owners come first, since they have the pipeline even while the dispatcher is down."""
        own = self.tasks[task]
        if own in self._owners:
            yield own
        yield from sorted(self._owners - {own}, key=lambda name: keys.derive(name, task))
        others = self._ring_from(keys.derive(own or task) % max(1, len(self.executors)))
        yield from (name for name in others if name not in self._owners)

    @cached_property
    def _owners(self) -> set[str]:
        return self.executors.keys() & self.tasks

    def _ring_from(self, start: int) -> list[str]:
        return self._ring[start:] + self._ring[:start]

    @cached_property
    def _ring(self) -> list[str]:
        """The same for all consumers. It scatters a worker's executors, which fail together."""
        return sorted(self.executors, key=keys.derive)

    def _share(self) -> tuple[int, int]:
        """An arc of the ring. Every executor lies on the arcs of equally many seats."""
        size = len(self.executors)
        width = min(self.seats, max(_OVERLAP, math.ceil(FEW * self.seats / size)))
        return self.seat * size // self.seats, (self.seat + width) * size // self.seats


def _enough(names: Iterable[str], count: int, links: Mapping[str, Health]) -> Iterator[str]:
    """The first `count`, and more while some fail: two for each, to find a rare good one soon."""
    room, ready = count, 0
    for name in names:
        yield name
        link = links.get(name)
        room += 1 if link and link.failing else -1
        ready += bool(link and link.ready)
        if not room or ready == count:
            return
