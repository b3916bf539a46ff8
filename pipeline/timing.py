"""Time and counts for each op, taken from outside its node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

from feedline.pipeline.chunk import Chunk, Positions
from feedline.pipeline.op import Json, Node, Op, walk
from feedline.pipeline.op_table import op_table

T = TypeVar("T")

MAX_ROWS = 64
"""A pipeline with more ops, such as a mix of hundreds of inputs, has one row for each name."""


@dataclass(slots=True)
class Tally:
    seconds: float = 0.0
    """The op's own, without its inputs'."""
    elements: int = 0


class Timed(Node):
    """Moves the time of each call from the tally of the op that made it to this op's."""

    def __init__(self, node: Node, tally: Tally, caller: Tally, indexed: bool) -> None:
        self._node, self._tally, self._caller = node, tally, caller
        if indexed:  # Only `get` computes anything.
            vars(self).update(size=node.size, pass_over=node.pass_over)

    def _timed(self, method: Callable[..., T], *arguments: Any) -> T:
        began = perf_counter()
        try:
            return method(*arguments)
        finally:
            seconds = perf_counter() - began
            self._tally.seconds += seconds
            self._caller.seconds -= seconds

    def get(self, positions: Positions) -> Chunk:
        chunk = self._timed(self._node.get, positions)
        self._tally.elements += len(chunk.origins)
        return chunk

    def size(self, cap: int) -> int:
        return self._timed(self._node.size, cap)

    def pass_over(self, position: int) -> None:
        self._timed(self._node.pass_over, position)

    def at_hand(self) -> int:
        return self._timed(self._node.at_hand)

    def save(self) -> Json:
        return self._node.save()

    def load(self, state: Json) -> None:
        self._node.load(state)


class Outline:
    """The ops that the user wrote, as rows with their sources first."""

    def __init__(self, root: Op) -> None:
        self.names: list[str] = []
        self.inputs: list[list[int]] = []
        self.rows: dict[Op, int] = {}
        ops = walk(root)
        merging = sum(op.timed for op in ops) > MAX_ROWS
        named: dict[str, int] = {}
        shown: dict[Op, int] = {}
        for op in ops:
            if not op.timed:
                shown[op] = shown[op.inputs[0]]
                continue
            name = op.title
            if merging and name not in named and len(named) >= MAX_ROWS - 1:
                name = "(other ops)"
            if not merging or name not in named:
                named[name] = len(self.names)
                self.names.append(name)
                self.inputs.append([])
            row = shown[op] = self.rows[op] = named[name]
            earlier = {shown[each] for each in op.inputs if shown[each] < row}
            self.inputs[row] = sorted(earlier.union(self.inputs[row]))

    def table(self, tallies: Mapping[Op, Tally]) -> list[dict[str, Any]]:
        seconds, elements = [0.0] * len(self.names), [0] * len(self.names)
        for op, tally in list(tallies.items()):
            seconds[self.rows[op]] += tally.seconds
            elements[self.rows[op]] += tally.elements
        return op_table(self.names, self.inputs, elements, seconds, seconds)


class Stopwatch:
    """Adds up the time in which any thread is inside it. It can be read while it runs."""

    def __init__(self) -> None:
        self._inside: list[None] = []
        self._reading: tuple[float, float | None] = (0.0, None)

    def start(self) -> None:
        self._inside.append(None)
        if self._reading[1] is None:
            self._reading = (self._reading[0], perf_counter())

    def stop(self) -> None:
        self._inside.pop()
        if not self._inside:
            self._reading = (self.seconds, None)

    @property
    def seconds(self) -> float:
        total, since = self._reading
        return total if since is None else total + perf_counter() - since
