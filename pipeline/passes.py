"""The iterator of a dataset: one pass over one epoch, in this process."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any, Self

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
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 512, 128 << 10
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


class Pass(map):  # type: ignore[type-arg]
    """Begins at its first `next()`. After raising an element's failure, it goes on.

    It is built of iterators that are written in C, as a `__next__` in Python would cost more than
    all else that a small element needs. They call `next` on a list's iterator once for each
    element, and then on `_Refill`. A `map` does not take an exception, or the end, as final.
    """

    _refill: "_Refill"
    _signature: str

    def __new__(cls, op: Op, progress: Progress, signature: str) -> Self:
        refill = _Refill(op, progress)
        turns = iter(partial(refill.due.pop, None, [refill]), None)
        self = super().__new__(cls, next, chain.from_iterable(turns))
        self._refill, self._signature = refill, signature
        return self

    def state_dict(self) -> dict[str, Any]:
        """The position after the last element that was handed out."""
        return exported(self._refill.op, self._refill.state(), self._signature)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes this iterator give the rest of the state's epoch."""
        self._refill.begin(checked_state(self._refill.op, state, self._signature))


class _Refill:
    """Gives the first element of the next run, and leaves the turns for the rest in `due`."""

    def __init__(self, op: Op, progress: Progress) -> None:
        self.op = op
        self.due: dict[None, Iterable[Iterator[Any]]] = {}
        self._progress = progress
        self._place: Place | None = None
        self._read: _Indexed | _Streamed | None = None
        self._runs: deque[Items | Failure] = deque()

    def state(self) -> State:
        return self._progress.upcoming if self._place is None else self._place.state()

    def begin(self, start: State) -> Place:
        if self._place is not None:
            self._place.take_back()
        self._place, self._read, self._runs = Place(self.op, start), None, deque()
        self._progress.begin(self._place)
        return self._place

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        place = self._place
        if place is None:
            start, skips_finished = self._progress.next_start(), self._progress.skips_finished
            place = self.begin(start)
            may_skip = skips_finished and (start.position or start.finished)
            # An uneven last step leaves some ranks nothing to read, though the position moves.
            if not self._fetch(place) and may_skip and place.state().position == start.position:
                place = self.begin(State(start.epoch + 1))
        if place.closed and not place.finished:
            raise ValueError(CLOSED)
        place.ready = iter(())  # So that the next elements can have the memory of the last.
        if not self._runs and not self._fetch(place):
            raise StopIteration
        run = self._runs.popleft()
        if isinstance(run, Failure):
            place.end += 1
            raise run.error
        turns = repeat(iter(as_list(run)), len(run))
        place.ready, place.end, self.due[None] = turns, place.end + len(run), turns
        return next(next(turns))

    def _fetch(self, place: Place) -> bool:
        if place.finished or place.start.finished:
            place.finished = True
            return False
        for feed in self.op.services:
            feed.waiting.start()
        try:
            if self._read is None:
                start = place.state()
                direct = self.op.indexed or self.op.feed is not None
                self._read = (_Indexed if direct else _Streamed)(place, start)
            elements = self._read.chunk()
        except BaseException:
            # The nodes may be halfway through something. The next call reopens them.
            self._read = None
            raise
        finally:
            for feed in self.op.services:
                feed.waiting.stop()
        if isinstance(elements, Rows):
            size = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * len(elements) // (elements.nbytes + 1) + 1)
            self._runs += (elements[at : at + size] for at in range(0, len(elements), size))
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
        count = max(1, node.at_hand())
        if not place.op.indexed:
            place.mark = node.save()
        if place.op is place.op.feed:  # They are computed already, so there is nothing to pace.
            return node.get(range(place.end, place.end + count)).items
        count = min(count, self._pacer.size)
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
