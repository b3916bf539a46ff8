"""What a node knows of the run that it is part of."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from feedline.pipeline import keys, pacing
from feedline.pipeline.chunk import SOURCE_BITS
from feedline.pipeline.collate import Later
from feedline.pipeline.op import Json, Node, Op, walk
from feedline.pipeline.pacing import Pacer
from feedline.pipeline.state import State
from feedline.pipeline.timing import Tally, Timed

Entry = tuple[int, Any, Sequence[int]]
"""A held element: its position in the input, itself, and its origin."""


@dataclass
class Runtime:
    """What the process that runs a pipeline asks of it. The defaults suit a trainer."""

    managed: bool = False
    """A worker's way: global generators are seeded, and `prefetch` starts no thread."""
    drawing: set[Hashable] = field(default_factory=set)
    """The functions that were seen to draw from a global generator."""
    announce: Callable[[int | None], None] | None = None
    """Told the id of each call of user code, and None after it, while a crash is tracked down."""
    crashing: frozenset[int] = frozenset()
    """The calls that fail without being made."""
    stacks_later: Later | None = None
    """For a batch that is only sent, which then copies its rows once instead of twice."""
    check: Callable[[], None] = lambda: None
    """Called between chunks; raises to abandon the run."""
    pacers: dict[Op | None, Pacer] = field(default_factory=dict)
    """What one lane or repetition has learnt of an op's speed serves the next."""
    tallies: dict[Op, Tally] = field(default_factory=lambda: defaultdict(Tally))
    schedules: WeakValueDictionary[Hashable, Any] = field(default_factory=WeakValueDictionary)
    """What one lane has worked out of an indexed mix serves the others."""
    replaying: bool = False
    dropped: int = 0
    """How many failures `ignore_errors` has dropped, replays aside."""


@dataclass
class Leftover:
    """What a lane leaves to the closing lane at one op. The state can rebuild the entries."""

    state: Json
    entries: list[Entry] | None = None


Leftovers = dict[str, Leftover]


@dataclass
class Run:
    """One reading of a pipeline, or of one lane of it."""

    root: Op
    runtime: Runtime
    leftovers: Leftovers = field(default_factory=dict)
    received: Sequence[Leftovers] = ()
    """In the closing lane, the leftovers of every other lane."""
    start: State = field(default_factory=State)
    delivered: Callable[[], int] = lambda: 0
    """Where the user's own reading started and where it stands, for the root's `feed`."""


class Graph:
    """Numbers the ops of one pipeline."""

    def __init__(self, root: Op) -> None:
        self._root = root

    @cached_property
    def ops(self) -> list[Op]:
        return walk(self._root)

    @cached_property
    def numbers(self) -> dict[Op, int]:
        """Counted within each name, so adding an op of another kind reshuffles nothing."""
        counts = Counter[str]()
        numbers = {}
        for op in self.ops:
            numbers[op] = counts[op.name]
            counts[op.name] += 1
        return numbers

    @cached_property
    def sources(self) -> dict[Op, int]:
        return {op: i for i, op in enumerate(op for op in self.ops if not op.inputs)}


class Context(NamedTuple):
    run: Run
    graph: Graph
    epoch: int
    """`repeat` gives each repetition an epoch of its own."""
    seed: int | None = None
    salt: int = 0
    """Sets apart the unsharded copies of a pipeline."""
    lane: int = 0
    lanes: int = 1
    outer: "tuple[Context, Op, int, Sequence[int]] | None" = None
    """For a dataset that a user's function returned: that op, the position and its origin."""
    opening: Op | None = None
    tally: Tally = Tally()
    """Of the op that reads what is opened."""

    @staticmethod
    def of(run: Run, epoch: int) -> "Context":
        return Context(run, Graph(run.root), epoch)

    @property
    def closing(self) -> bool:
        return self.lane == self.lanes

    def open(self, op: Op, opener: Callable[["Context"], Node] | None = None) -> Node:
        """`opener` stands in for the op's own, where its reader knows a quicker way."""
        opener = opener or op.open
        if self.outer is not None:  # An inner dataset's time is that of the op that made it.
            return opener(self)
        tally = self.run.runtime.tallies[op] if op.timed else self.tally
        node = opener(self._replace(opening=self.opening if op.indexed else op, tally=tally))
        return Timed(node, tally, self.tally, op.indexed) if op.timed else node

    def pacer(self) -> Pacer:
        """For the op that is being opened, or else for the reader of the whole pipeline."""
        if self.outer is not None:  # The op that reads an inner dataset sets the pace.
            return Pacer(pacing.MAX_CHUNK)
        runtime = self.run.runtime
        return runtime.pacers.setdefault(self.opening, Pacer(patient=runtime.managed))

    def within(self, op: Op, position: int, origin: Sequence[int], inner: Op) -> "Context":
        return Context(self.run, Graph(inner), self.epoch, outer=(self, op, position, origin))

    def key(self, op: Op, own_seed: int | None = None) -> int:
        """The key of an op's random choices. Ops given one seed choose alike."""
        lane = 0 if op.indexed else self.lane
        if own_seed is not None:
            return keys.derive(own_seed, self.epoch, self.salt, lane)
        seed = (op.inherited_seed or 0) if self.seed is None else self.seed
        key = keys.derive(seed, self.epoch, self.salt, lane, op.name, self.graph.numbers[op])
        if self.outer is None:
            return key
        context, outer_op, position, _ = self.outer
        return keys.derive(key, context.key(outer_op), position)

    def source_number(self, op: Op) -> int:
        return self.graph.sources[op] if self.outer is None else 0

    def record(self, origin: Sequence[int]) -> str:
        """How an error names the source record at `origin`."""
        source, index, item = map(int, origin)
        if self.outer is not None:
            return f"item {index} from {self.outer[0].record(self.outer[3])}"
        name = list(self.graph.sources)[source % (1 << SOURCE_BITS)].record(index)
        return f"item {item - 1} from {name}" if item else name
