"""The op whose elements come from a job, so that later ops can run in the trainer."""

import json
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from feedline.client.bookmark import NO_QUEUE_STATE, RankBookmark
from feedline.client.history import PassRecord
from feedline.client.reader import Reader
from feedline.client.shares import Steps
from feedline.client.subscription import Subscription
from feedline.pipeline import keys
from feedline.pipeline.chunk import Chunk, Failure, Positions, end_of, scale, split_at, take
from feedline.pipeline.context import Context
from feedline.pipeline.errors import StateError
from feedline.pipeline.op import Json, Node, walk
from feedline.pipeline.place import Feed
from feedline.pipeline.planner import Layout
from feedline.pipeline.rows import Items, as_list
from feedline.pipeline.state import State
from feedline.pipeline.timing import Stopwatch


@dataclass(frozen=True, eq=False)
class Served(Feed):
    name = "distribute"

    subscription: Subscription
    flagged: bool = False

    @property
    def signature(self) -> str:
        return self.subscription.plan.signature

    @property
    def label(self) -> str:
        return "distribute()"

    @property
    def waiting(self) -> Stopwatch:
        return self.subscription.history.statistics.waiting

    @cached_property
    def endless(self) -> bool:
        return self.subscription.plan.endless

    @property
    def length(self) -> int | None:
        total, steps = self.subscription.total, self.subscription.steps(0)
        if total is None or self.subscription.options.mode == "queue":
            return None
        mine, pad = steps.mine(range(steps.end(total)))
        return len(mine) + (pad is not None)

    @cached_property
    def inherited_seed(self) -> int:
        """Random ops in the trainer follow the pipeline's seeds, and differ between ranks."""
        return keys.derive(self.signature, self.subscription.options.index)

    def record(self, index: int) -> str:
        return f"this consumer's element {index}"

    def adopt(self, state: State) -> None:
        self.subscription.adopt(state)

    def complete(self, state: State) -> State:
        if self.subscription.options.mode == "queue":
            return replace(state, inexact=NO_QUEUE_STATE)
        if state.detail or not (detail := self.subscription.detail()):
            return state
        return replace(state, detail=json.dumps(detail))

    def open(self, context: Context) -> Node:
        return _Serving(self, context)


class _Count:
    """How far the node has fetched and been read. Others may hold this without holding the node."""

    def __init__(self, position: int) -> None:
        self.fetched = self.read = position


@dataclass
class _Fetched:
    start: int
    elements: Items
    saved: Json

    @property
    def end(self) -> int:
        return self.start + len(self.elements)


class _Serving(Node):
    """Numbers this consumer's elements consecutively. It connects when it is first read.

    Where the user gets them one to one, the numbers start at the job's own position, and the
    user's count says what was delivered. Otherwise later ops keep state of their own, which
    ties the state to the number of ranks.
    """

    def __init__(self, op: Served, context: Context) -> None:
        self._op = op
        self._context = context
        self._direct = context.run.root.feed is op and context.outer is None
        self._start = context.run.start if self._direct else State()
        self._first = self._start.position
        self._count = count = _Count(self._first)
        self._delivered = context.run.delivered if self._direct else lambda: count.read
        self._saved = (json.loads(self._start.detail or "null") or {}).get("lanes")
        self._steps: Steps | None = None
        self._record: PassRecord | None = None
        self._reader: Reader | None = None
        self._release: Any = lambda: None
        self._ready: deque[_Fetched] = deque()
        self._lists: Iterator[tuple[Items, bool]] = iter(())
        self._lists_saved: Json = None
        self._ended = False

    def _begin(self) -> Steps:
        subscription, epoch = self._op.subscription, self._context.epoch
        if self._steps is None:
            self._steps = subscription.steps(subscription.origin(epoch, self._start))
        if self._record is None:
            delivered, first = self._delivered, self._first
            self._record = PassRecord(epoch, self._steps, lambda: delivered() - first)
            weakref.finalize(self, self._record.freeze)
            subscription.begin(self._record)
        return self._steps

    def _fetch(self) -> bool:
        subscription, count, delivered = self._op.subscription, self._count, self._delivered
        if self._reader is None:
            steps, before = self._begin(), count.fetched
            start = steps.origin + (count.fetched - self._first) * steps.count
            self._reader = subscription.reader(
                self._context.epoch, steps, start, self._saved, lambda: delivered() - before
            )
            self._release = weakref.finalize(self, subscription.release, self._reader)
        while not self._ended:
            for elements, padded in self._lists:
                elements = _flagged(as_list(elements), padded) if self._op.flagged else elements
                self._ready.append(_Fetched(count.fetched, elements, self._lists_saved))
                count.fetched += len(elements)
                return True
            if segment := subscription.read(self._reader):
                self._lists, self._lists_saved = segment.lists(), segment.saved
            self._ended = segment is None
        return False

    def _head(self) -> _Fetched | None:
        return self._ready[0] if self._ready or self._fetch() else None

    def pass_over(self, position: int) -> None:
        while self._count.read < position and (head := self._head()):
            self._count.read = min(position, head.end)
            if self._count.read == head.end:
                self._saved = self._ready.popleft().saved

    def get(self, positions: Positions) -> Chunk:
        parts, source = [], self._context.source_number(self._op)
        while len(positions):
            self.pass_over(int(positions[0]))
            if (head := self._head()) is None:
                self._finish()
                break
            here, positions = split_at(positions, head.end)
            whole = len(here) == len(head.elements)
            elements = head.elements if whole else take(head.elements, scale(here, 1, -head.start))
            parts.append(Chunk.from_source(source, here, elements))
            self.pass_over(end_of(here))
        return Chunk.join(parts)

    def _finish(self) -> None:
        if self._record is not None and not self._record.finished:
            self._record.finished = True
            self._op.subscription.joined().service.check_ranks(ask=True)

    def size(self, cap: int) -> int:
        while self._count.fetched < cap and self._fetch():
            pass
        return min(self._count.fetched, cap)

    def at_hand(self) -> int:
        return head.end - self._count.read if (head := self._head()) else 0

    def save(self) -> Json:
        subscription = self._op.subscription
        return RankBookmark(
            self._begin(),
            self._first,
            self._count.read,
            self._reader.book.total if self._reader else None,
            subscription.detail(self._ready[0].saved if self._ready else self._saved),
            NO_QUEUE_STATE if subscription.options.mode == "queue" else "",
        )

    def load(self, state: Json) -> None:
        subscription, steps = self._op.subscription, Steps(*state["steps"])
        later = (op for op in walk(self._context.run.root) if op.services and op.inputs)
        own = [op.name for op in later if not op.positional or op.name == "shuffle"]
        if steps.count != subscription.options.count or (
            own and steps.index != subscription.options.index
        ):
            raise StateError(
                f"The state was saved by rank {steps.index} of {steps.count}, and the ops after "
                f"distribute tie it to that {'rank' if own else 'number of ranks'}. For a state "
                "that restores any ranks, use only map and prefetch after distribute."
            )
        if state["detail"]:
            subscription.adopt_layout(Layout(*state["detail"]["layout"]))
        self._release()
        self._steps, self._reader, self._ended = subscription.steps(steps.origin), None, False
        self._saved = state["detail"] and state["detail"]["lanes"]
        self._count.fetched = self._count.read = state["position"]
        self._ready.clear()
        self._lists = iter(())


def _flagged(elements: list[Any], padded: bool) -> list[Any]:
    flags = [False] * (len(elements) - 1) + [padded]
    return [pair[0] if type(pair[0]) is Failure else pair for pair in zip(elements, flags)]
