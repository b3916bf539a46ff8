"""`concatenate`, and the node that it shares with `repeat`."""

import bisect
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

from feedline.pipeline.chunk import Chunk, Positions, end_of, scale
from feedline.pipeline.context import Context
from feedline.pipeline.op import Combining, Json, Node


@dataclass(frozen=True, eq=False)
class Concatenate(Combining):
    name = "concatenate"

    @cached_property
    def length(self) -> int | None:
        known = [op.length for op in self.branches if op.length is not None]
        return sum(known) if len(known) == len(self.branches) else None

    def open(self, context: Context) -> Node:
        return _Branches(self, context)


@dataclass
class _Part:
    number: int
    start: int
    node: Node | None


class Chain(Node):
    """One part after another. Each is opened when it is reached, and closed when it is passed.

    `size` may look several parts ahead of `get`, so a stream keeps a list of open ones.
    """

    def __init__(self, indexed: bool) -> None:
        self._indexed = indexed
        self._starts = [0]  # Of an indexed chain's parts, so that it can go back.
        self._parts: list[_Part] = []

    @abstractmethod
    def open_part(self, number: int, start: int) -> Node | None:
        """None after the last."""

    def nearest(self, position: int) -> tuple[int, int]:
        """The number and start of an indexed chain's last known part at or before `position`."""
        number = bisect.bisect_right(self._starts, position) - 1
        return number, self._starts[number]

    def _open(self, number: int, start: int) -> _Part:
        if self._indexed and number == len(self._starts):
            self._starts.append(start)
        return _Part(number, start, self.open_part(number, start))

    def _first(self, position: int) -> _Part:
        """The first open part, which an indexed chain moves to `position`."""
        if self._indexed:
            number, start = self.nearest(position)
            if not self._parts or self._parts[0].number != number:
                self._parts = [self._open(number, start)]
        elif not self._parts:
            self._parts = [self._open(0, 0)]
        return self._parts[0]

    def _after(self, index: int, cap: int) -> _Part | None:
        """The part that follows the open one at `index`, if that ends before `cap`."""
        part = self._parts[index]
        if part.node is None:
            return None
        if index + 1 == len(self._parts):
            end = part.start + part.node.size(cap - part.start)
            if end == cap:
                return None
            self._parts.append(self._open(part.number + 1, end))
        following = self._parts[index + 1]
        return following if following.start < cap else None

    def get(self, positions: Positions) -> Chunk:
        chunks = []
        while len(positions):
            part = self._first(int(positions[0]))
            if part.node is None:
                break
            chunks.append(part.node.get(scale(positions, 1, -part.start)))
            cap, positions = end_of(positions), positions[len(chunks[-1]) :]
            if len(positions):
                self._after(0, cap)
                del self._parts[0]
        return Chunk.join(chunks)

    def size(self, cap: int) -> int:
        if cap <= self._first(max(cap - 1, 0)).start:
            return cap
        index = 0
        while self._after(index, cap):
            if self._indexed:
                del self._parts[0]
            else:
                index += 1
        last = self._parts[index]
        return last.start if last.node is None else cap

    def pass_over(self, position: int) -> None:
        while not self._indexed and (part := self._first(position)).start < position:
            if part.node is not None:
                part.node.pass_over(position - part.start)
            if not self._after(0, position):
                return
            del self._parts[0]

    def save(self) -> Json:
        if self._indexed or not self._parts:
            return None
        part = self._parts[0]
        return [part.number, part.start, None if part.node is None else part.node.save()]

    def load(self, state: Json) -> None:
        if state is None:
            self._parts = []
            return
        number, start, inner = state
        # Keeping an open part lets a generator skip forward instead of starting again.
        same = [part for part in self._parts if (part.number, part.start) == (number, start)]
        self._parts = same or [self._open(number, start)]
        if self._parts[0].node is not None:
            self._parts[0].node.load(inner)


class _Branches(Chain):
    def __init__(self, op: Concatenate, context: Context) -> None:
        super().__init__(op.indexed)
        self._op = op
        self._context = context
        self._opened: dict[int, Node] = {}

    def open_part(self, number: int, start: int) -> Node | None:
        if number == len(self._op.branches):
            return None
        node = self._opened.get(number) or self._context.open(self._op.branches[number])
        if self._indexed:
            self._opened[number] = node
        return node
