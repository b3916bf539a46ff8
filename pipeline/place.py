"""Where a pass stands, and which pass of a dataset comes next."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import length_hint
from typing import Any

from feedline.pipeline.context import Runtime
from feedline.pipeline.keys import Hashes
from feedline.pipeline.op import Json, Op
from feedline.pipeline.state import State
from feedline.pipeline.timing import Stopwatch


class Feed(Op):
    """The op of a data service. Its states are about the whole job, and not about one rank."""

    positional = False

    @property
    def services(self) -> tuple["Feed", ...]:
        return (self,)

    @property
    @abstractmethod
    def waiting(self) -> Stopwatch:
        """To be run while the user waits for an element."""

    @property
    def feed(self) -> "Feed":
        return self

    @abstractmethod
    def adopt(self, state: State) -> None:
        """Prepares to resume from `state`, or raises if that cannot be done."""

    @abstractmethod
    def complete(self, state: State) -> State:
        """Adds to a state from outside a pass what later epochs need to keep their order."""


class Bookmark(ABC):
    """What the node of a data service saves. It becomes JSON only if the user asks for a state."""

    inexact: str = ""

    @abstractmethod
    def state_at(self, position: int, finished: bool) -> State:
        """The state for every rank, once this one has been handed what lies before `position`."""

    @abstractmethod
    def to_json(self) -> Json:
        """The state for the ops that run after the service."""


class Place:
    """Outlives its pass without keeping the pass's nodes alive."""

    def __init__(self, op: Op, start: State) -> None:
        self.op = op
        self.start = start
        self.finished = self.closed = False
        self.runtime = Runtime()
        self.ready: Iterator[Any] = iter(())
        """Has an item for each element that is about to be handed out."""
        self.end = start.position
        """The position after those."""
        self.mark: Json = None
        """Saved before the chunk that is being handed out."""
        self.digests: Hashes | None = None

    def position(self) -> int:
        return self.end - length_hint(self.ready)

    def take_back(self) -> None:
        """What has not been handed out never will be."""
        self.end = self.position()
        deque(self.ready, maxlen=0)

    def close(self) -> None:
        """Makes the pass raise from now on."""
        self.closed = True
        self.take_back()

    def state(self) -> State:
        position, epoch = self.position(), self.start.epoch
        if isinstance(self.mark, Bookmark):
            state = self.mark.state_at(position, self.finished)
            return replace(state, epoch=epoch)
        if position == self.start.position and not self.finished:
            return self.start
        finished = self.finished or position == self.op.length
        if self.op.indexed:
            return State(epoch, position, finished)
        return self._stream_state(State(epoch, position, finished))

    def _stream_state(self, state: State) -> State:
        bookmarks: list[Bookmark] = []

        def encode(bookmark: Bookmark) -> Json:
            bookmarks.append(bookmark)
            return bookmark.to_json()

        offset = state.position - self.mark[0] if self.mark else 0
        digest = int(self.digests[offset - 1]) if offset and self.digests is not None else None
        detail = json.dumps({"restart_point": self.mark, "digest": digest}, default=encode)
        inexact = next((bookmark.inexact for bookmark in bookmarks if bookmark.inexact), "")
        return replace(state, detail="" if state.finished else detail, inexact=inexact)


class Progress:
    """A dataset's count of epochs."""

    def __init__(self) -> None:
        self.current: Place | None = None
        self.upcoming = State()
        self.skips_finished = True
        """Whether a start at the very end of an epoch goes on with the next one."""
        self.first_epoch: Callable[[], int] | None = None
        """Asked by the first pass, unless the user has said where to start."""

    @property
    def epoch(self) -> int:
        if self.current is not None and not self.current.finished:
            return self.current.start.epoch
        return self.upcoming.epoch + (self.upcoming.finished and self.skips_finished)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.upcoming.epoch:
            self.upcoming = State(epoch)
        self.current, self.skips_finished, self.first_epoch = None, False, None

    def load(self, state: State) -> None:
        self.current, self.upcoming, self.skips_finished = None, state, True
        self.first_epoch = None

    def next_start(self) -> State:
        return self.upcoming if self.first_epoch is None else State(self.first_epoch())

    def state(self) -> State:
        return self.upcoming if self.current is None else self.current.state()

    def begin(self, place: Place) -> None:
        self.current, self.upcoming = place, State(place.start.epoch + 1)
        self.first_epoch = None
