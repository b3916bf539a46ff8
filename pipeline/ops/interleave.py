"""`interleave`, and what is an interleave of one at a time: `flat_map`, `unbatch`, reducers."""

import reprlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import SOURCE_BITS, Chunk, Failure, hole
from feedline.pipeline.context import Context, Entry
from feedline.pipeline.errors import DivergenceError
from feedline.pipeline.op import Described, Json, Node, Unary
from feedline.pipeline.ops.generator import Returned
from feedline.pipeline.rows import Items, joined
from feedline.pipeline.stream import Stream
from feedline.pipeline.tape import Tape, chunk_of, positions_of

_MAX_OPENED_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Interleave(Unary):
    settings = ("cycle_length", "block_length")
    positional = False

    fn: Callable[[Any], Any]
    called: str = "interleave"
    cycle_length: int = 1
    block_length: int = 1
    pad_to: int = 1
    """Set by the planner: holes fill what each input gave to a multiple of this."""

    @property
    def name(self) -> str:
        return self.called

    def open(self, context: Context) -> Node:
        return _Interleaving(self, context)


class _Inner:
    """What the function made of one input: a list, or a node."""

    __slots__ = ("entry", "items", "node", "position", "tagged")

    def __init__(self, entry: Entry, source: list[Any] | Node, tagged: bool = False) -> None:
        self.entry = entry
        self.items = source if isinstance(source, list) else []
        self.node = None if isinstance(source, list) else source
        self.tagged = tagged  # A stream can diverge by itself, so its origins must count.
        self.position = 0

    def available(self, count: int) -> int:
        cap = self.position + count
        return (self.node.size(cap) if self.node else min(len(self.items), cap)) - self.position

    def take(self, count: int, output: "_Output") -> int:
        start = self.position
        elements: Items
        if self.node is None:
            elements = self.items[start : start + count]
        else:
            chunk = self.node.get(range(start, start + count))
            elements = chunk.items
            if self.tagged:
                output.tags.append((output.count, chunk.fold_origins()))
        self.position += len(elements)
        output.add(self.entry, start, elements)
        return len(elements)


class _Output:
    """Collects runs of elements, and works out all their origins at the end."""

    def __init__(self) -> None:
        self.count = 0
        self._parts: list[Items] = []
        self.tags: list[tuple[int, Any]] = []
        self._runs: list[int] = []

    def add(self, entry: Entry, start: int, elements: Items) -> None:
        self._runs += (*entry[2], start + 1 - self.count, len(elements))
        self._parts.append(elements)
        self.count += len(elements)

    def chunk(self) -> Chunk:
        runs = np.array(self._runs, np.int64).reshape(-1, 5)
        rows = runs.repeat(runs[:, 4], axis=0)
        origins = np.empty((len(rows), 3), np.int64)
        origins[:, 0] = rows[:, 0] + ((rows[:, 2] * 0x2545F491) << SOURCE_BITS)
        origins[:, 1] = rows[:, 1]
        origins[:, 2] = rows[:, 3] + np.arange(len(rows))
        for start, tags in self.tags:
            origins[start : start + len(tags), 0] += tags << SOURCE_BITS
        return Chunk(joined(self._parts), origins)


class _Interleaving(Stream):
    def __init__(self, op: Interleave, context: Context) -> None:
        super().__init__(context)
        self._op = op
        self._context = context
        self._caller = Caller(op, context)
        self._tape = Tape(context.open(op.input), self._held)
        self._cycle: list[_Inner | None] = [None] * op.cycle_length
        self._waiting: deque[_Inner] = deque()
        self._turn = self._taken = 0
        self._input_ended = False
        self._last_length: int | None = None

    def _held(self) -> Iterable[Entry]:
        return [inner.entry for inner in (*self._cycle, *self._waiting) if inner]

    def read(self, count: int) -> Chunk | None:
        if rounds := self._whole_rounds(count):
            return rounds
        output, cycle, single = _Output(), self._cycle, len(self._cycle) == 1
        for _ in range(count + len(cycle)):  # Bounded, since every input may give nothing.
            room = count - output.count
            inner = cycle[self._turn] or self._next_inner(room)
            if inner is None and not any(cycle):
                return output.chunk() if output.count else None
            cycle[self._turn] = inner
            if inner is not None:
                wanted = room if single else min(room, self._op.block_length - self._taken)
                got = inner.take(wanted, output)
                self._taken += got
                if got < wanted:
                    self._close(inner, output)
            if cycle[self._turn] is None or self._taken >= self._op.block_length:
                self._turn, self._taken = (self._turn + 1) % len(cycle), 0
                if self._turn == 0 and not single:
                    break  # The next read may take whole rounds.
            if output.count >= count:
                break
        return output.chunk()

    def _whole_rounds(self, count: int) -> Chunk | None:
        """Takes several turns from every open input at once, if none ends on the way."""
        block, inners = self._op.block_length, list(filter(None, self._cycle))
        settled = len(inners) == len(self._cycle) or (self._input_ended and not self._waiting)
        if len(self._cycle) == 1 or self._turn or self._taken or not inners or not settled:
            return None
        rounds = count // (block * len(inners))
        for inner in inners:
            rounds = rounds and inner.available(rounds * block) // block
        if not rounds:
            return None
        output = _Output()
        for inner in inners:
            inner.take(rounds * block, output)
        order = np.arange(output.count).reshape(len(inners), rounds, block)
        return output.chunk().take(order.transpose(1, 0, 2).ravel())

    def _close(self, inner: _Inner, output: _Output) -> None:
        self._cycle[self._turn] = None
        self._last_length = inner.position
        if holes := -inner.position % self._op.pad_to:
            output.add(inner.entry, inner.position, [hole()] * holes)

    def _next_inner(self, room: int) -> _Inner | None:
        if not self._waiting and not self._input_ended:
            # Short results are made many at a time, and long ones only when they are needed.
            count = 1 if self._last_length is None else room // (self._last_length + 1) + 1
            entries = self._tape.read(min(count, _MAX_OPENED_AT_ONCE))
            self._input_ended = not entries
            self._waiting += self._open(entries)
        return self._waiting.popleft() if self._waiting else None

    def _open(self, entries: list[Entry]) -> list[_Inner]:
        if not entries:
            return []
        results = self._caller.each(self._op.fn, chunk_of(entries), positions_of(entries))
        return list(map(self._inner, entries, results))

    def _inner(self, entry: Entry, result: Any) -> _Inner:
        position, _, origin = entry
        entry = (position, None, origin)
        if type(result) is list or type(result) is tuple:
            return _Inner(entry, list(result))
        if type(result) is Failure:
            return _Inner(entry, [result])
        if isinstance(result, Described):
            op = result._op
        elif isinstance(result, Iterable) or hasattr(type(result), "__getitem__"):
            op = Returned(lambda: result, self._op)
        else:
            message = f"{self._op.name} needs a Dataset or an iterable from its function, not "
            error = TypeError(f"{message}{reprlib.repr(result)}.")
            return _Inner(entry, [self._caller.fail(error, origin)])
        node = self._context.within(self._op, position, origin, op).open(op)
        return _Inner(entry, node, tagged=not op.indexed and not isinstance(op, Returned))

    def snapshot(self) -> Json:
        cycle = [
            inner and [inner.entry[0], inner.position, inner.node and [inner.node.save()]]
            for inner in self._cycle
        ]
        return [self._tape.save(), cycle, self._turn, self._taken]

    def restore(self, snapshot: Json) -> None:
        tape, cycle, self._turn, self._taken = snapshot
        inners = {inner.entry[0]: inner for inner in self._open(self._tape.load(tape))}
        self._cycle = [saved and inners.pop(saved[0]) for saved in cycle]
        self._waiting = deque(inners.values())
        self._input_ended = False
        for inner, saved in zip(self._cycle, cycle):
            if inner is not None:
                inner.position = saved[1]
                if (inner.node is None) != (saved[2] is None):
                    raise DivergenceError
                if inner.node is not None:
                    inner.node.load(saved[2][0])
