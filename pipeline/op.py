"""The contract between ops: an `Op` describes, and opens into a `Node` that computes."""

import dataclasses
import functools
import os
import types
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np

from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.chunk import Chunk, Positions, compact, end_of, split_at
from feedline.pipeline.keys import Ints

if TYPE_CHECKING:
    from feedline.pipeline.context import Context
    from feedline.pipeline.place import Feed

Json: TypeAlias = Any


class Node(ABC):
    """Computes elements by position. On a stream, each `get` starts after the last one's answer."""

    inputs: Sequence["Node"] = ()

    @abstractmethod
    def get(self, positions: Positions) -> Chunk:
        """The elements at `positions`. A short answer is the end."""

    def size(self, cap: int) -> int:
        """`min(length, cap)`. A stream holds what it had to compute to find out."""
        return self.inputs[0].size(cap)

    def pass_over(self, position: int) -> None:
        """Says that nothing before `position` will be read, so `size` need not hold it."""
        for node in self.inputs:
            node.pass_over(position)

    def at_hand(self) -> int:
        """How many of the next elements need no wait for another process."""
        return MAX_POSITION

    def save(self) -> Json:
        """A state from which every position after the last `get` can be read."""
        states = [node.save() for node in self.inputs]
        return states[0] if len(states) == 1 else states

    def load(self, state: Json) -> None:
        """Goes back or forth to a saved state."""
        for node, own in zip(self.inputs, [state] if len(self.inputs) == 1 else state):
            node.load(own)


def existing(node: Node, positions: Positions) -> Positions:
    """The positions that `node` has. Asking first keeps its inputs from moving past its end."""
    if not len(positions):
        return positions
    node.pass_over(int(positions[0]))
    return split_at(positions, node.size(end_of(positions)))[0]


def gather(node: Node, positions: Ints) -> Chunk:
    """`node.get` for distinct positions, in any order, that are known to exist."""
    order = np.argsort(positions)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return node.get(compact(positions[order])).take(places)


class Op(ABC):
    """An immutable description of one step. Subclasses are frozen dataclasses."""

    settings: ClassVar[tuple[str, ...] | None] = ()
    """The fields that a saved state pins. None leaves the whole op out of the state."""

    positional: ClassVar[bool] = True
    """Whether element i can be computed from i, given inputs of which that is true."""

    one_to_one: ClassVar[bool] = False
    """Whether element i is made from the input's element i alone, whatever i is."""

    timed: ClassVar[bool] = True
    """Whether statistics show the op. If not, its time goes to the op that reads it."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The method that users call."""

    @abstractmethod
    def open(self, context: "Context") -> Node: ...

    @property
    def inputs(self) -> tuple["Op", ...]:
        return ()

    def with_inputs(self, inputs: Sequence["Op"]) -> Self:
        return self

    @cached_property
    def indexed(self) -> bool:
        return self.positional and all(op.indexed for op in self.inputs)

    @cached_property
    def endless(self) -> bool:
        return any(op.endless for op in self.inputs)

    @cached_property
    def length(self) -> int | None:
        """None if the op is endless, or must be run to find out."""
        return None

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The depth of the pipeline that ends here, and its ops, once for each use."""
        extents = [op.extent for op in self.inputs]
        return 1 + max([e[0] for e in extents], default=0), 1 + sum([e[1] for e in extents])

    @cached_property
    def services(self) -> tuple["Feed", ...]:
        """The ops of data services that any of its elements come from."""
        return tuple({feed: None for op in self.inputs for feed in op.services})

    @cached_property
    def inherited_seed(self) -> int | None:
        seeds = (op.inherited_seed for op in self.inputs)
        return next((seed for seed in seeds if seed is not None), None)

    @property
    def feed(self) -> "Feed | None":
        """The op of a data service whose elements this op hands on one to one, if any."""
        return self.inputs[0].feed if self.one_to_one else None

    @property
    def function(self) -> Any:
        """The user's function, if the op has one."""
        return getattr(self, "fn", None)

    @property
    def label(self) -> str:
        """The op as errors and plans show it: `map(decode)`."""
        if self.function is None:
            return self.signature
        return f"{self.name}({function_name(self.function)})"

    @property
    def title(self) -> str:
        """The op as statistics show it, which hold no settings: those may quote data."""
        if self.function is None or self.label == self.signature:
            return self.name
        fn = _unwrapped(self.function)
        if not isinstance(fn, types.LambdaType) or fn.__name__ != "<lambda>":
            return self.label
        # The code's own file name does not survive the journey to a worker.
        file = os.path.basename(fn.__globals__.get("__file__", "line"))
        return f"{self.name}(lambda at {file}:{fn.__code__.co_firstlineno})"

    @property
    def signature(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self.settings or ())
        return f"{self.name}({', '.join(shown)})"

    def record(self, index: int) -> str:
        """How an error names one of this source's records."""
        return f"record {index} of {self.name}"

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Unary(Op):
    input: Op

    @property
    def inputs(self) -> tuple[Op, ...]:
        return (self.input,)

    def with_inputs(self, inputs: Sequence[Op]) -> Self:
        return self.replace(input=inputs[0])

    @cached_property
    def length(self) -> int | None:
        known = self.input.length
        return None if known is None else self.length_from(known)

    def length_from(self, length: int) -> int | None:
        """The op's length, given its input's."""
        return length if self.positional else None


@dataclass(frozen=True, eq=False)
class Combining(Op):
    branches: tuple[Op, ...]

    @property
    def inputs(self) -> tuple[Op, ...]:
        return self.branches

    def with_inputs(self, inputs: Sequence[Op]) -> Self:
        return self.replace(branches=tuple(inputs))


class Described:
    """Holds an op. Nodes know a Dataset by this base, since they cannot import it."""

    _op: Op


def _unwrapped(fn: Any) -> Any:
    while isinstance(fn, functools.partial) or hasattr(fn, "__wrapped__"):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__wrapped__
    return fn


def function_name(fn: Any) -> str:
    fn = _unwrapped(fn)
    return str(getattr(fn, "__name__", type(fn).__name__))


def walk(root: Op) -> list[Op]:
    """Each op once, after its inputs."""
    seen: dict[Op, None] = {}
    _visit(root, seen)
    return list(seen)


def _visit(op: Op, seen: dict[Op, None]) -> None:
    # As a closure it would be a cycle, which keeps a dropped loader connected for a while.
    if op not in seen:
        for upstream in op.inputs:
            _visit(upstream, seen)
        seen[op] = None
