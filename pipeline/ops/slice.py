"""`take`, `skip` and `shard`, and a lane's share: ops that pick positions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feedline.pipeline import keys
from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.chunk import Chunk, Positions, as_array, scale, split_at
from feedline.pipeline.context import Context
from feedline.pipeline.op import Node, Op, Unary


class Slicing(Node):
    """Takes one position from each row of `step`, the first row being at `start`.

    With a key, the position within each row is turned by a hash of the row's number.
    """

    def __init__(
        self,
        source: Node,
        start: int = 0,
        step: int = 1,
        column: int = 0,
        count: int = MAX_POSITION,
        key: int | None = None,
    ) -> None:
        self.inputs = (source,)
        self._start, self._step, self._column, self._key = start, step, column, key
        self._count = min(count, MAX_POSITION // step)

    def _locate(self, rows: Positions) -> Positions:
        if self._key is None or self._step == 1:
            return scale(rows, self._step, self._start + self._column)
        rows = as_array(rows)
        columns = (self._column + keys.below(self._key, rows, self._step)) % self._step
        return self._start + rows * self._step + columns

    def get(self, positions: Positions) -> Chunk:
        return self.inputs[0].get(self._locate(split_at(positions, self._count)[0]))

    def size(self, cap: int) -> int:
        cap = min(cap, self._count)
        if cap == 0:
            return 0
        self.inputs[0].pass_over(self._start)
        total = self.inputs[0].size(int(self._locate(np.array([cap - 1]))[0]) + 1)
        rows = max(total - self._start, 0) // self._step
        return min(cap, rows + int(self._locate(np.array([rows]))[0] < total))

    def pass_over(self, position: int) -> None:
        if self._count:
            self.inputs[0].pass_over(self._start + min(position, self._count) * self._step)


@dataclass(frozen=True, eq=False)
class Take(Unary):
    name = "take"
    settings = ("n",)

    n: int

    @cached_property
    def endless(self) -> bool:
        return False

    @cached_property
    def length(self) -> int | None:
        known = self.n if self.input.endless else self.input.length
        return None if known is None else min(known, self.n)

    def open(self, context: Context) -> Node:
        return Slicing(context.open(self.input), count=self.n)


@dataclass(frozen=True, eq=False)
class Skip(Unary):
    name = "skip"
    settings = ("n",)

    n: int

    def length_from(self, length: int) -> int:
        return max(length - self.n, 0)

    def open(self, context: Context) -> Node:
        return Slicing(context.open(self.input), start=self.n)


@dataclass(frozen=True, eq=False)
class Shard(Unary):
    name = "shard"
    settings = ("n", "index")

    n: int
    index: int

    def length_from(self, length: int) -> int:
        return len(range(self.index, length, self.n))

    def open(self, context: Context) -> Node:
        return Slicing(context.open(self.input), step=self.n, column=self.index)


@dataclass(frozen=True, eq=False)
class Share(Unary):
    """A lane's part of an indexed prefix. A plain stride would lock on to periods in the data."""

    name = "share"
    positional = timed = False

    def open(self, context: Context) -> Node:
        return _share(self, context, context.open(self.input), context.lane, context.lanes)


@dataclass(frozen=True, eq=False)
class Split(Unary):
    """A lane's part of a stream with few pieces. The lanes on one piece divide its records."""

    name = "split"
    positional = timed = False

    pieces: int

    def open(self, context: Context) -> Node:
        turn, piece = divmod(context.lane, self.pieces)
        source = context._replace(lane=piece, lanes=self.pieces).open(self.input)
        return _share(self, context, source, turn, len(range(piece, context.lanes, self.pieces)))


def _share(op: Op, context: Context, source: Node, turn: int, sharers: int) -> Node:
    if context.closing:
        return Slicing(source, count=0)
    return Slicing(source, step=sharers, column=turn, key=context._replace(lane=0).key(op))
