"""The iterator of a dataset: one pass over one epoch, in this process."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.pipeline import state as states
from feedline.pipeline.chunk import Failure, failures_in
from feedline.pipeline.context import Context, Run
from feedline.pipeline.cursor import Cursor
from feedline.pipeline.errors import DivergenceError, StateError
from feedline.pipeline.op import Op
from feedline.pipeline.place import Place, Progress
from feedline.pipeline.rows import Items, Rows, as_list
from feedline.pipeline.state import State

CLOSED = "The loader is closed."
_ROWS_AT_ONCE = 512
"""So few dicts stay in the processor's cache, and do not set off the garbage collector."""


def checked_state(op: Op, saved: Any, signature: str) -> State:
    """The state in a user's dict, if `op` can resume from it."""
    state = states.from_dict(saved, signature)
    inside = state.position and not state.finished
    if op.feed is not None:
        op.feed.adopt(state)
    elif inside and not op.indexed and "restart_point" not in json.loads(state.detail or "{}"):
        raise StateError(
            "The state is from a distributed run, whose lanes give another order. Load it into "
            'a loader; distribute("inline") makes one that runs in this process.'
        )
    return state


def exported(op: Op, state: State, signature: str) -> dict[str, Any]:
    return states.to_dict(state if op.feed is None else op.feed.complete(state), signature)


class Pass(Iterator[Any]):
    """Begins at its first `next()`. After raising an element's failure, it goes on."""

    __slots__ = (
        "__weakref__",
        "_op",
        "_place",
        "_progress",
        "_read",
        "_ready",
        "_runs",
        "_signature",
    )

    def __init__(self, op: Op, progress: Progress, signature: str) -> None:
        self._op = op
        self._progress = progress
        self._signature = signature
        self._forget(None)

    def _forget(self, place: Place | None) -> None:
        self._place = place
        self._read: _Indexed | _Streamed | None = None
        self._ready: Iterator[Any] = iter(())
        self._runs: deque[Items | Failure] = deque()

    def __next__(self) -> Any:
        for element in self._ready:
            return element
        return self._refill()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last element that was handed out."""
        state = self._progress.upcoming if self._place is None else self._place.state()
        return exported(self._op, state, self._signature)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes this iterator give the rest of the state's epoch."""
        self._begin(checked_state(self._op, state, self._signature))

    def _begin(self, start: State) -> Place:
        place = Place(self._op, start)
        self._forget(place)
        self._progress.begin(place)
        return place

    def _refill(self) -> Any:
        place = self._place
        if place is None:
            start, skips_finished = self._progress.next_start(), self._progress.skips_finished
            place = self._begin(start)
            may_skip = skips_finished and (start.position or start.finished)
            # An uneven last step leaves some ranks nothing to read, though the position moves.
            if not self._fetch(place) and may_skip and place.state().position == start.position:
                place = self._begin(State(start.epoch + 1))
        if place.closed and not place.finished:
            raise ValueError(CLOSED)
        if not self._runs and not self._fetch(place):
            raise StopIteration
        run = self._runs.popleft()
        if isinstance(run, Failure):
            place.end += 1
            raise run.error
        place.ready, place.end = iter(as_list(run)), place.end + len(run)
        self._ready = place.ready
        return next(self._ready)

    def _fetch(self, place: Place) -> bool:
        if place.finished or place.start.finished:
            place.finished = True
            return False
        for feed in self._op.services:
            feed.waiting.start()
        try:
            if self._read is None:
                start = place.state()
                direct = self._op.indexed or self._op.feed is not None
                self._read = (_Indexed if direct else _Streamed)(place, start)
            elements = self._read.chunk()
        except BaseException:
            # The nodes may be halfway through something. The next call reopens them.
            self._read = None
            raise
        finally:
            for feed in self._op.services:
                feed.waiting.stop()
        if isinstance(elements, Rows):
            starts = range(0, len(elements), _ROWS_AT_ONCE)
            self._runs += (elements[start : start + _ROWS_AT_ONCE] for start in starts)
        else:
            self._queue_between_failures(elements)
        if not elements:
            place.finished, self._read = True, None
        return bool(elements)

    def _queue_between_failures(self, elements: list[Any]) -> None:
        start_of_run = 0
        for index in failures_in(elements):
            self._runs += filter(None, (elements[start_of_run:index], elements[index]))
            start_of_run = index + 1
        if start_of_run < len(elements):
            self._runs.append(elements[start_of_run:] if start_of_run else elements)


class _Indexed:
    """Reads a pipeline whose position says it all: an indexed one, or one that a service feeds."""

    def __init__(self, place: Place, start: State) -> None:
        self._place = place
        place.start, place.end, place.mark = start, start.position, None
        run = Run(place.op, place.runtime, start=start, delivered=place.position)
        context = Context.of(run, start.epoch)
        self._node, self._pacer = context.open(place.op), context.pacer()

    def chunk(self) -> Items:
        place, node = self._place, self._node
        count = max(1, min(node.at_hand(), self._pacer.size))
        if not place.op.indexed:
            place.mark = node.save()
        self._pacer.begin()
        elements = node.get(range(place.end, place.end + count)).items
        self._pacer.end(count, elements)
        return elements


class _Streamed:
    def __init__(self, place: Place, start: State) -> None:
        self._place = place
        detail = json.loads(start.detail or "{}")
        context = Context.of(Run(place.op, place.runtime), start.epoch)
        self._cursor = cursor = Cursor(context, detail.get("restart_point"))
        cursor.replay(start.position)
        if cursor.position != start.position or detail.get("digest") not in (None, cursor.digest):
            raise DivergenceError

    def chunk(self) -> Items:
        mark = self._cursor.restart_point()
        elements, digests = self._cursor.read()
        self._place.mark, self._place.digests = mark, digests
        return elements
