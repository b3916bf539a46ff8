"""Sends each read to an executor, and to another if that one is lost. It runs on the loop."""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import InvalidStateError

from feedline.client.flow import READ_SECONDS
from feedline.client.link import Link, Points
from feedline.client.options import Options
from feedline.client.roster import Roster
from feedline.client.service import Ticket
from feedline.pipeline.errors import ServiceError
from feedline.protos.dispatcher_pb2 import Refresh
from feedline.protos.executor_pb2 import Open, Read
from feedline.transport import addresses, background, channels
from feedline.transport.credentials import Key

_log = logging.getLogger("feedline")
_ALWAYS_QUEUED = 2
_UNOWNED = (4, READ_SECONDS)
_OWNED = (64, 3 * READ_SECONDS)
"""The most reads, and seconds of work, to give an executor. The rest wait here, where reads that
were lost can overtake them, and reads that have no owner can go to whoever is free first."""
_KEPT_POINTS = 8
_MANY_LINKS = 128
_CRASH_PAUSE_SECONDS = 0.3
"""Time for the news of which record crashed to arrive, before it can crash one more."""


class Router:
    def __init__(self, key: Key, options: Options, opening: Open) -> None:
        self.links: dict[str, Link] = {}
        """Of the executors that it needs. Replaced, not changed: other threads read it."""
        self._roster = Roster()
        self._choosing: asyncio.Handle | None = None
        self._key = key
        self._options = options
        self._opening = opening
        self._host = addresses.this_host() if options.target_workers == "auto" else None
        self._leaving: set[Link] = set()
        self._running: set[asyncio.Task[None]] = set()
        self._pending: list[Ticket] = []
        self._crashing: set[int] = set()
        self._points: Points = defaultdict(lambda: deque(maxlen=_KEPT_POINTS))
        self._serials = itertools.count()
        self._pause: asyncio.TimerHandle | None = None
        self._refusals: set[str] = set()
        self._error: BaseException | None = None

    def refresh(self, refresh: Refresh, roster: Roster) -> None:
        if self._error is not None:
            return
        opening = self._opening
        opening.job, opening.dataset, opening.digest = refresh.job, refresh.dataset, refresh.digest
        opening.lanes = refresh.lanes
        self._crashing.update(refresh.crashing)  # Kept, also if the dispatcher forgets.
        # A dispatcher that has just restarted knows of no workers yet.
        trusted = roster.executors or not any(link.ready for link in self.links.values())
        if trusted and roster is not self._roster:
            self._roster = roster
            self._choose()

    def _choose(self) -> None:
        """Connects to the executors that are needed now, and lets the others go."""
        self._choosing = None
        if self._error is None:
            old, names = self.links, self._roster.wanted(self.links, self._host)
            if len(names) > _MANY_LINKS:
                channels.allow_many_sockets()
            self.links = {name: old.get(name) or self._link(name) for name in names}
            self._leaving.update(link for name, link in old.items() if name not in self.links)
        self._dispatch()

    def _link(self, name: str) -> Link:
        link = Link(self._roster.executors[name], self._key, self._options, self._points)
        running = link.start(self._opening, self._changed, self._dispatch)
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        return link

    def width(self) -> int:
        return self._roster.width(self._host)

    def stripes(self) -> list[int]:
        """For each task, a number that the tasks of one executor share."""
        numbers: dict[str, int] = {}
        return [
            numbers.setdefault(name, task) if name in self._roster.executors else task
            for task, name in enumerate(self._roster.tasks)
        ]

    def costs(self) -> dict[str, float]:
        """They serve to place tasks."""
        links = self.links.items() if self._roster.tasks else ()
        return {name: link.cost for name, link in links if link.cost}

    def submit(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.serial = next(self._serials)
        self._pending += tickets
        self._dispatch()

    def _changed(self, lost: list[Ticket]) -> None:
        for ticket in lost:
            ticket.losses += 1
            ticket.read.careful = True
        if lost:
            self._pending = sorted(self._pending + lost, key=lambda ticket: ticket.serial)
        if self._pause is None and any(ticket.losses > 1 for ticket in lost):
            self._pause = asyncio.get_running_loop().call_later(_CRASH_PAUSE_SECONDS, self._resume)
        # Once for all the links that change together.
        self._choosing = self._choosing or asyncio.get_running_loop().call_soon(self._choose)

    def _resume(self) -> None:
        self._pause = None
        self._dispatch()

    def _dispatch(self) -> None:
        for idle in [link for link in self._leaving if not link.tickets]:
            self._leaving.remove(idle)
            idle.stop()
        if error := self._error or self._refused():
            _fail(self._pending, error)
            self._pending = []
        if self._pause is not None or not self._pending:
            return
        free = {
            link: None for link in self.links.values() if link.ready and _has_room(link, _OWNED)
        }
        room = len(self._pending)
        if limit := self._options.max_outstanding_requests:
            room = limit - sum(len(link.tickets) for link in self.links.values())
        waiting: list[Ticket] = []
        blocked: set[int | None] = set()  # The tasks whose reads have to wait.
        pending = iter(self._pending)
        for ticket in pending if room > 0 and free else ():
            owned = ticket.task is not None and ticket.task < len(self._roster.tasks)
            task, link = ticket.task if owned else None, None
            if task not in blocked:
                if ticket.future.cancelled():
                    continue
                link = self._least_busy(free) if task is None else self._owner(task)
            if link is None or link not in free:
                blocked.add(task)
                waiting.append(ticket)
                continue
            ticket.read.crashing[:] = self._crashing
            self._freshen(ticket.read)
            link.send(ticket)
            if not _has_room(link, _OWNED):
                del free[link]
            if not (room := room - 1) or not free:
                break
        self._pending = [*waiting, *pending]

    def _freshen(self, read: Read) -> None:
        """A read was made well ahead of its turn. A later restart point shortens any replay."""
        for epoch, point in self._points.get(read.lane, ()):
            if epoch == read.epoch and read.restart_point.position < point.position <= read.since:
                read.restart_point.CopyFrom(point)

    def _owner(self, task: int) -> Link | None:
        link = self.links.get(self._roster.owner(task, self.links) or "")
        return link if link and link.ready else None

    def _least_busy(self, ready: Iterable[Link]) -> Link | None:
        free = [link for link in ready if _has_room(link, _UNOWNED)]
        near = self._host is not None
        # Among idle ones, the longest idle; and under "auto" this host's before all others.
        return min(
            free,
            key=lambda link: (len(link.tickets), near and not link.local, link.last_serial),
            default=None,
        )

    def _refused(self) -> ServiceError | None:
        """One worker that cannot run the job does not end it while others can."""
        refusals = [link.refusal for link in self.links.values() if link.refusal]
        if refusals and len(refusals) == len(self._roster.executors):
            return ServiceError(refusals[0])
        if refusals and any(link.ready for link in self.links.values()):
            for refusal in set(refusals) - self._refusals:
                self._refusals.add(refusal)
                _log.warning("Reading from the other executors only. %s", refusal)
        return None

    async def close(self, error: BaseException) -> None:
        self._error = error
        await background.end(list(self._running))
        self._dispatch()


def _has_room(link: Link, most: tuple[int, float]) -> bool:
    if len(link.tickets) < _ALWAYS_QUEUED:
        return True
    return len(link.tickets) < most[0] and sum(t.seconds for t in link.tickets) < most[1]


def _fail(tickets: list[Ticket], error: BaseException) -> None:
    for ticket in tickets:
        with contextlib.suppress(InvalidStateError):
            ticket.future.set_exception(error)
