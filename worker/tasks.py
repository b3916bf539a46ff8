"""A task answers reads of one epoch of an indexed job, or of one lane of a stream."""

import bisect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from feedline.pipeline import cursor as cursors
from feedline.pipeline import rows, trees
from feedline.pipeline.chunk import (
    Positions,
    end_of,
    scale,
    split_at,
    take,
)
from feedline.pipeline.context import Context, Leftovers
from feedline.pipeline.cursor import Cursor
from feedline.pipeline.errors import DivergenceError, ServiceError
from feedline.pipeline.op import Node
from feedline.pipeline.pacing import MarkTimer
from feedline.pipeline.rows import Items
from feedline.protos.executor_pb2 import Read, Reply, RestartPoint
from feedline.transport.limits import MAX_RESTART_POINT_BYTES
from feedline.worker.window import Cache, Window, filled

MAX_CURSORS = 4
_MAX_RESTART_POINTS = 64


@dataclass
class Answer:
    reply: Reply = field(default_factory=Reply)
    elements: Items = field(default_factory=list)
    computed: int = 0


class Task(ABC):
    def __init__(self, cache: Cache) -> None:
        self.window = Window()
        self._cache = cache

    @abstractmethod
    def read(self, read: Read, positions: Positions, deadline: float) -> Answer | None:
        """None if the deadline came during a replay; the next call goes on from there."""

    @abstractmethod
    def rest(self) -> None:
        """Closes the nodes. The window stays, and the next read opens what it needs."""


class IndexedTask(Task):
    def __init__(self, cache: Cache, new_context: Callable[[], Context]) -> None:
        super().__init__(cache)
        self._new_context = new_context
        self._pacer = new_context().pacer()
        self._node: Node | None = None

    def rest(self) -> None:
        self._node = None

    def read(self, read: Read, positions: Positions, deadline: float) -> Answer:
        if self._node is None:
            context = self._new_context()
            self._node = context.open(context.run.root)
        answer, until = Answer(), max(read.until, end_of(positions))
        answer.reply.reached = self._node.size(until)
        if answer.reply.reached < until:
            answer.reply.length = answer.reply.reached
        positions = split_at(positions, answer.reply.reached)[0]
        found, missing = self.window.lookup(positions)
        computed: list[Any] = []
        while len(missing) and answer.reply.nbytes <= read.max_bytes:
            part, missing = missing[: self._pacer.size], missing[self._pacer.size :]
            self._pacer.begin()
            elements = self._node.get(part).elements
            self._pacer.end(len(part), elements)
            if len(elements) < len(part):
                raise DivergenceError
            if read.keep:
                self._cache.add(self.window, part, elements)
            answer.reply.nbytes += trees.total_nbytes(elements)
            computed += elements
        answer.computed = len(computed)
        answer.elements, answer.reply.hits = filled(found, computed, len(positions))
        return answer


class LaneTask(Task):
    """A read ahead of the window computes. One behind it replays, on a cursor of its own."""

    def __init__(self, cache: Cache, new_context: Callable[[], Context]) -> None:
        super().__init__(cache)
        self.leftovers: Leftovers = {}
        self.final_digest: int | None = None
        self._new_context = new_context
        self._cursors: list[Cursor] = []  # The most recently used is last.
        self._points: list[RestartPoint] = []
        self._timer = MarkTimer()
        self._reached = 0
        self._end: RestartPoint | None = None

    def rest(self) -> None:
        self._cursors, self.leftovers = [], {}

    def read(self, read: Read, positions: Positions, deadline: float) -> Answer | None:
        answer, until = Answer(), max(read.until, end_of(positions))
        if not read.glance:
            goal = max(until, read.witness)
            if self._end is not None:
                goal = min(goal, self._end.position)
            positions = split_at(positions, goal)[0]
            found, missing = self.window.lookup(positions)
            computed = self._compute(read, missing, goal, answer, deadline)
            if computed is None:
                return None
            answer.elements, answer.reply.hits = filled(found, computed, len(positions))
        self._describe(read, until, answer.reply)
        return answer

    def _compute(
        self, read: Read, missing: Positions, goal: int, answer: Answer, deadline: float
    ) -> Items | None:
        computed: list[Items] = []
        if goal <= self._reached:
            goal = end_of(missing)
        if not goal:
            return []
        first = int(missing[0]) if len(missing) else goal
        cursor = self._cursor_for(read, first)
        stop, checkpoints = end_of(missing), {read.since, read.until, read.witness} - {0}
        while cursor.position < goal and not cursor.ended and answer.reply.nbytes <= read.max_bytes:
            start = cursor.position
            if not any(computed) and start < first and time.monotonic() > deadline:
                return None
            if start in checkpoints:
                answer.reply.digests[start] = cursor.digest
            elements, digests = self._step(cursor, goal - start)
            answer.computed += len(elements)
            for position in checkpoints:
                if start < position <= cursor.position:
                    answer.reply.digests[position] = int(digests[position - start - 1])
            here, missing = split_at(missing, cursor.position)
            whole = len(here) == len(elements)
            wanted = elements if whole else take(elements, scale(here, 1, -start))
            answer.reply.nbytes += rows.nbytes(wanted)
            computed.append(wanted)
            skip = 0 if read.keep else max(stop or read.until, read.since, start) - start
            kept = range(start + skip, cursor.position)
            self._cache.add(self.window, kept, elements[skip:], digests[skip:])
        return rows.joined(computed)

    def _step(self, cursor: Cursor, most: int) -> tuple[Items, Any]:
        replaying = cursor.position < self._reached
        cursor.run.runtime.replaying = replaying
        try:
            elements, digests = cursor.read(
                min(most, self._reached - cursor.position) if replaying else most
            )
        except BaseException:
            self._cursors.remove(cursor)
            raise
        finally:
            cursor.run.runtime.replaying = False
        self._reached = max(self._reached, cursor.position)
        if cursor.ended:
            self._cursors.remove(cursor)
            if cursor.position < self._reached:
                raise DivergenceError
            self._end, self.final_digest = _restart_point(cursor), cursor.digest
            self.leftovers = cursor.run.leftovers
        elif self._timer.due() and (
            not self._points or cursor.position > self._points[-1].position
        ):
            self._points.append(self._timer.run(lambda: _restart_point(cursor)))
            if len(self._points) > _MAX_RESTART_POINTS:  # Dense near the front, sparse behind.
                del self._points[: _MAX_RESTART_POINTS // 2 : 2]
        return elements, digests

    def _cursor_for(self, read: Read, position: int) -> Cursor:
        """The cursor nearest before `position`, unless a restart point is nearer."""
        start = min(read.since or position, position)
        points = [self._point_before(start), read.restart_point]
        point = max((p for p in points if p.position <= start), key=lambda p: p.position)
        usable = (c for c in self._cursors if point.position <= c.position <= position)
        cursor = max(usable, key=lambda c: c.position, default=None)
        if cursor is None:
            cursor = Cursor(
                self._new_context(), cursors.unpack(point.packed) if point.packed else None
            )
            self._reached = max(self._reached, cursor.position)
        others = [each for each in self._cursors if each.position != cursor.position]
        self._cursors = [*others, cursor][-MAX_CURSORS:]
        return cursor

    def _point_before(self, position: int) -> RestartPoint:
        index = bisect.bisect_right(self._points, position, key=lambda point: point.position)
        return self._points[index - 1] if index else RestartPoint()

    def _describe(self, read: Read, until: int, reply: Reply) -> None:
        reply.reached = self._reached
        for position in {read.since, read.until, read.witness}.difference(reply.digests):
            if (digest := self.window.digest_before(position)) is not None:
                reply.digests[position] = digest
        if self._end is not None and self.final_digest is not None:
            reply.length = self._end.position
            reply.digests[reply.length] = self.final_digest
            reply.end.CopyFrom(self._end)
        if (point := self._point_before(until)).position > read.restart_point.position:
            reply.restart_point.CopyFrom(point)


def _restart_point(cursor: Cursor) -> RestartPoint:
    packed = cursors.pack(cursor.restart_point())
    if len(packed) > MAX_RESTART_POINT_BYTES:
        raise ServiceError(
            f"A lane's restart point is over the limit of {MAX_RESTART_POINT_BYTES >> 20} MB: its "
            "windows hold too many elements. Give group_by_window a max_buffered."
        )
    return RestartPoint(position=cursor.position, packed=packed)
