"""The base of ops that hold elements until they make a group, and their part in lanes."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from feedline.pipeline.chunk import Chunk, Positions
from feedline.pipeline.context import Context, Entry, Leftover, Run
from feedline.pipeline.op import Json, Node, Unary
from feedline.pipeline.ops.concatenate import Chain
from feedline.pipeline.pacing import Pacer
from feedline.pipeline.stream import Stream
from feedline.pipeline.tape import Tape, chunk_of


@dataclass(frozen=True, eq=False)
class HandingOver(Unary):
    """An op that, at the end of a lane, has something to tell the closing lane."""

    positional = False

    handover: int | None = field(default=None, kw_only=True)
    """Set by the planner: the number under which it does so."""

    def hand_over(self, context: Context, leftover: Leftover) -> None:
        leftovers = context.run.leftovers
        for key, earlier in leftovers.items():
            # Memory must not grow with the repetitions; the state can rebuild these.
            if key.startswith(f"{self.handover}:"):
                earlier.entries = None
        leftovers[self._key(context)] = leftover

    def received(self, context: Context) -> list[Leftover]:
        return [leftovers[self._key(context)] for leftovers in context.run.received]

    def _key(self, context: Context) -> str:
        return f"{self.handover}:{context.epoch}"


class Gathering(Stream):
    """At the end of its input, flushes what it holds, or leaves that to the closing lane."""

    def __init__(self, op: HandingOver, context: Context) -> None:
        super().__init__(context)
        self._handing = op
        self._context = context
        source = _ClosingInput(op, context) if context.closing else context.open(op.input)
        self.tape = Tape(source, self.held)
        self._done = False

    @abstractmethod
    def add(self, positions: Positions, chunk: Chunk) -> Chunk:
        """Takes in the next elements and gives the groups that they complete."""

    @abstractmethod
    def flush(self) -> Chunk:
        """The partial groups."""

    @abstractmethod
    def held(self) -> Iterable[Entry]: ...

    @abstractmethod
    def hold(self, entries: list[Entry], detail: Json) -> None:
        """Replaces what is held with what a snapshot held."""

    def detail(self) -> Json:
        """What a snapshot needs besides the held positions."""
        return None

    def leftovers(self) -> list[Entry]:
        return sorted(self.held(), key=lambda entry: entry[0])

    def read(self, count: int) -> Chunk | None:
        if self._done:
            return None
        start = self.tape.position
        if chunk := self.tape.read_chunk(count):
            return self.add(range(start, self.tape.position), chunk)
        last = None
        if self._handing.handover is None or self._context.closing:
            last = self.flush()
        else:
            self._handing.hand_over(self._context, Leftover(self.snapshot(), self.leftovers()))
        self._done = True
        self.hold([], None)
        return last

    def snapshot(self) -> Json:
        return None if self._done else [self.tape.save(), self.detail()]

    def restore(self, snapshot: Json) -> None:
        self._done = snapshot is None
        if not self._done:
            self.hold(self.tape.load(snapshot[0]), snapshot[1])


class _ClosingInput(Chain):
    """What the closing lane's own ops made of earlier leftovers, then this op's leftovers."""

    def __init__(self, op: HandingOver, context: Context) -> None:
        super().__init__(indexed=False)
        self._op = op
        self._context = context

    def open_part(self, number: int, start: int) -> Node | None:
        if number == 0:
            return self._context.open(self._op.input)
        return _Received(self._op, self._context) if number == 1 else None


class _Received(Stream):
    """The leftovers of every lane at one op, lane after lane."""

    def __init__(self, op: HandingOver, context: Context) -> None:
        super().__init__(context)
        self._pacer = Pacer()  # It ignores the count, and must not teach the op's own pacer.
        self._op = op
        self._context = context
        self._lane = 0

    def read(self, count: int) -> Chunk | None:
        if self._lane == self._context.lanes:
            return None
        leftover = self._op.received(self._context)[self._lane]
        entries = leftover.entries
        if entries is None:
            run = self._context.run
            scratch = Run(run.root, run.runtime)
            node = self._op.open(self._context._replace(run=scratch, lane=self._lane))
            assert isinstance(node, Gathering)
            node.restore(leftover.state)
            entries = node.leftovers()
        self._lane += 1
        return chunk_of(entries)

    def snapshot(self) -> Json:
        return self._lane

    def restore(self, snapshot: Json) -> None:
        self._lane = snapshot
