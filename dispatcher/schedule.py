"""Where each job's tasks run, what its consumers are told of that, and how often."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from feedline.dispatcher import placement
from feedline.dispatcher.records import Consumer, Job, View
from feedline.dispatcher.roster import Listing, Roster, Target
from feedline.protos.dispatcher_pb2 import Refresh

STRIPES = 64
REPORT_SECONDS = 0.5
REBALANCE_SECONDS = 1.0
GATHER_SECONDS = 0.02
"""Workers come and go in bursts, and each burst should cost one refresh."""
REPORTS_PER_SECOND = 256
REFRESHES_PER_SECOND = 500
"""Over all jobs. The largest ones slow down to stay within these."""
CLAIMS_PER_SECOND = 256
"""In each queue. Its consumers claim again when half of what they have is used."""

NOTHING = View(Listing({}), [], {})
"""What a consumer knows when it joins."""


class Schedule:
    def __init__(self, roster: Roster) -> None:
        self.changed: dict[str, Job] = {}
        """The jobs whose views are out of date."""
        self._roster = roster
        self._loads = Counter[str]()

    def touch(self, job: Job, *, urgent: bool = False) -> None:
        self.changed[job.id] = job
        if urgent:
            job.settled_at = -math.inf

    def note_coming_or_going(self, job: Job, consumer: Consumer) -> None:
        """Most of a large job's ranks change nothing for the others."""
        seated = _seated_by_index(job, job.views)
        if not seated or not has_view(job, consumer):
            self.touch(job)

    def drop(self, job: Job) -> None:
        self.changed.pop(job.id, None)
        self._loads -= Counter(job.tasks)

    def rebalance(self, job: Job, now: float) -> None:
        due = job.tasks and now >= job.placed_at + REBALANCE_SECONDS * job.slowdown
        if due and self._place(job, job.views, now):
            self.touch(job)

    def due(self, now: float) -> list[Job]:
        return [job for job in self.changed.values() if now >= job.settled_at + job.gathering]

    def settle(self, job: Job, now: float) -> None:
        """Places the job's tasks, and brings its views up to date."""
        members = defaultdict[Target, list[str]](list)
        for consumer in job.consumers.values():
            members[consumer.target].append(consumer.id)
        self._place(job, members, now)
        by_index = _seated_by_index(job, members)
        job.views = {
            target: View(
                self._roster.listing(target),
                job.tasks,
                None if by_index else {name: seat for seat, name in enumerate(names)},
            )
            for target, names in members.items()
        }
        job.settled_at = now
        self.changed.pop(job.id, None)

    def _place(self, job: Job, targets: Collection[Target], now: float) -> bool:
        """Gives every task an executor. Returns whether anything moved."""
        usable = {}
        for target in targets:
            usable.update(self._roster.listing(target).executors)
        job.costs = {name: cost for name, cost in job.costs.items() if name in usable}
        job.executors, job.placed_at = len(usable), now
        count, before = _task_count(job), job.tasks
        if not count and not before:
            return False
        self._loads -= Counter(before)
        # The closing lane does little, so it goes with the first lane and is not counted.
        even = count - (not job.indexed)
        tasks = placement.place((before + [""] * even)[:even], list(usable), job.costs, self._loads)
        tasks = (tasks + tasks)[:count]
        self._loads.update(tasks)
        if tasks != before:  # Otherwise views go on sharing one list, which shows that at a glance.
            job.tasks = tasks
        return job.tasks is not before


def has_view(job: Job, consumer: Consumer) -> bool:
    """Whether the job has one that this consumer can start with."""
    view = job.views.get(consumer.target)
    return view is not None and len(view.tasks) == _task_count(job)


def _task_count(job: Job) -> int:
    if not job.indexed:
        return job.lanes + 1
    return STRIPES if job.twins or job.mode == "broadcast" else 0


def _seated_by_index(job: Job, targets: Collection[Target]) -> bool:
    """Whether all ranks, also those yet to come, may be taken to use the same executors.

    A rank with no job name has a job to itself, and nothing shows what tags the others have.
    """
    if job.mode == "queue" or len(targets) > 1:
        return False
    return all(target.host is None and (job.name or not target.tags) for target in targets)


def changes(consumer: Consumer, view: View, known: View) -> Refresh:
    """What takes a consumer from the view that it knows to this one."""
    refresh = Refresh(seat=consumer.index, seats=consumer.count, tasks=len(view.tasks))
    refresh.MergeFrom(view.listing.since(known.listing))
    if view.tasks is not known.tasks:
        had = dict(enumerate(known.tasks))
        refresh.moved.update({i: name for i, name in enumerate(view.tasks) if had.get(i) != name})
    if view.seats is not None:  # One that is newer than the view sits at the end.
        refresh.seat = view.seats.get(consumer.id, len(view.seats))
        refresh.seats = max(len(view.seats), refresh.seat + 1)
    return refresh


def pace(jobs: Collection[Job]) -> None:
    for job, slowdown in _slowdowns(jobs, REPORTS_PER_SECOND * REPORT_SECONDS):
        job.slowdown = slowdown
    for job, slowdown in _slowdowns(jobs, REFRESHES_PER_SECOND * GATHER_SECONDS):
        job.gathering = GATHER_SECONDS * slowdown if slowdown > 1 else 0


def _slowdowns(jobs: Collection[Job], room: float) -> Iterator[tuple[Job, float]]:
    """Shares out the attention for `room` consumers. What a small job leaves goes to the larger."""
    for served, job in enumerate(sorted(jobs, key=lambda job: len(job.consumers))):
        slowdown = max(1, len(job.consumers) * (len(jobs) - served) / room)
        room -= len(job.consumers) / slowdown
        yield job, slowdown
