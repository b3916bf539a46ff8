"""`repeat`."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from feedline.pipeline import keys
from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.chunk import Chunk, Failure, Positions, as_array, split_at
from feedline.pipeline.context import Context
from feedline.pipeline.keys import Ints
from feedline.pipeline.op import Json, Node, Unary
from feedline.pipeline.ops.concatenate import Chain
from feedline.pipeline.ops.shuffle import Shuffle
from feedline.pipeline.ops.sources import Source

NOTHING_TO_REPEAT = (
    "repeat() has nothing to repeat: its input is empty, or every element was filtered out or "
    "failed."
)
_SHORT = 1024
_EMPTY_ROUNDS = 64
"""In L lanes, a lane misses a lone record L times this often in a row with a chance of e^-64."""


@dataclass(frozen=True, eq=False)
class Repeat(Unary):
    name = "repeat"
    settings = ("count",)

    count: int | None

    @cached_property
    def endless(self) -> bool:
        return self.count is None or (self.count > 0 and self.input.endless)

    def length_from(self, length: int) -> int | None:
        return None if self.count is None else length * self.count

    def open(self, context: Context) -> Node:
        if isinstance(self.input, Source):
            return _Cycling(self, context.open(self.input))
        shuffle = self.input
        if isinstance(shuffle, Shuffle) and isinstance(shuffle.input, Source):
            if 0 < (shuffle.length or 0) <= min(_SHORT, shuffle.buffer_size or _SHORT):
                return context.open(shuffle, partial(_Reshuffling, self, shuffle))
        return _Repeating(self, context)

    def context_of(self, repetition: int, context: Context) -> Context:
        epoch = (context.epoch * (self.count or 2**32) + repetition) % (2**63 - 25)
        return context._replace(epoch=epoch)


class _Cycling(Node):
    """Opening a short source, such as a selector, anew for each repetition would be slow."""

    def __init__(self, op: Repeat, source: Node) -> None:
        self._source = source
        self._period = op.input.length or 1
        self._length = MAX_POSITION if op.length is None else op.length

    def get(self, positions: Positions) -> Chunk:
        positions = as_array(split_at(positions, self._length)[0])
        return self._source.get(self._indices(*np.divmod(positions, self._period)))

    def _indices(self, repetitions: Ints, offsets: Ints) -> Ints:
        return offsets

    def size(self, cap: int) -> int:
        return min(self._length, cap)


class _Reshuffling(_Cycling):
    """The same for a short source that is shuffled, such as the small part of a mix."""

    def __init__(self, op: Repeat, shuffle: Shuffle, context: Context) -> None:
        super().__init__(op, context.open(shuffle.input))
        self._key = lambda number: shuffle.window_key(
            shuffle.key(op.context_of(number, context)), 0
        )

    def _indices(self, repetitions: Ints, offsets: Ints) -> Ints:
        numbers, rows = np.unique(repetitions, return_inverse=True)
        for first in range(0, len(numbers), _SHORT):
            orders = keys.permutations(
                list(map(self._key, numbers[first:][:_SHORT].tolist())), self._period
            )
            part = slice(*rows.searchsorted([first, first + _SHORT]))
            offsets[part] = orders[rows[part] - first, offsets[part]]
        return offsets


class _Repeating(Chain):
    def __init__(self, op: Repeat, context: Context) -> None:
        super().__init__(op.indexed)
        self._op = op
        self._context = context
        self._empty_since = (0, 0)  # The first repetition that began at the latest start.

    def nearest(self, position: int) -> tuple[int, int]:
        period, count = self._op.input.length, self._op.count
        if period is None:
            return super().nearest(position)
        number = position // period if period else MAX_POSITION
        number = number if count is None else min(number, count)
        return number, number * period

    def open_part(self, number: int, start: int) -> Node | None:
        count, context = self._op.count, self._context
        if number == count:
            return None
        if start != self._empty_since[1]:
            self._empty_since = (number, start)
        patience = 1 if context.lanes == 1 and start == 0 else _EMPTY_ROUNDS * context.lanes
        if count is None and number - self._empty_since[0] >= patience:
            return _Failing()
        context.run.runtime.check()
        return self._op.context_of(number, context).open(self._op.input)

    def save(self) -> Json:
        state = super().save()
        failing = self._parts and isinstance(self._parts[0].node, _Failing)
        return [state, list(self._empty_since)] if failing else [state]

    def load(self, state: Json) -> None:
        self._empty_since = tuple(state[1]) if state[1:] else (0, -1 if state[0] else 0)
        super().load(state[0])


class _Failing(Node):
    """An endless pipeline does not end, so each position says why it has no element."""

    def get(self, positions: Positions) -> Chunk:
        return Chunk.of([Failure(ValueError(NOTHING_TO_REPEAT), fatal=True) for _ in positions])

    def size(self, cap: int) -> int:
        return cap
