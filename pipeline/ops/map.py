"""`map`, `random_map`, `enumerate` and `with_seed`: ops that leave every position where it is."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Failure, Positions, as_array
from feedline.pipeline.context import Context
from feedline.pipeline.op import Node, Unary


@dataclass(frozen=True, eq=False)
class Map(Unary):
    name = "map"
    one_to_one = True

    fn: Callable[[Any], Any]

    def open(self, context: Context) -> Node:
        return _Mapping(context.open(self.input), Caller(self, context), self.fn)


class _Mapping(Node):
    def __init__(
        self,
        source: Node,
        caller: Caller,
        fn: Callable[[Any], Any],
        before: Callable[[int], None] | None = None,
    ) -> None:
        self.inputs = (source,)
        self._caller = caller
        self._fn = fn
        self._before = before

    def get(self, positions: Positions) -> Chunk:
        chunk = self.inputs[0].get(positions)
        return Chunk(self._caller.each(self._fn, chunk, positions, self._before), chunk.origins)

    def at_hand(self) -> int:
        return self.inputs[0].at_hand()


@dataclass(frozen=True, eq=False)
class RandomMap(Unary):
    name = "random_map"

    fn: Callable[[Any, np.random.Generator], Any]

    def open(self, context: Context) -> Node:
        keyed = _KeyedCall(self.fn, context.key(self))
        return _Mapping(context.open(self.input), Caller(self, context), keyed.call, keyed.seek)


class _KeyedCall:
    """Resets one Philox generator for each position, which costs a tenth of making a new one."""

    def __init__(self, fn: Callable[[Any, np.random.Generator], Any], key: int) -> None:
        self._fn = fn
        self._key = key
        self._renew()

    def _renew(self) -> None:
        self._rng = np.random.Generator(np.random.Philox(key=self._key))
        self._state: Any = self._rng.bit_generator.state
        self._references = sys.getrefcount(self._rng)

    def seek(self, position: int) -> None:
        if sys.getrefcount(self._rng) > self._references:  # The last element kept its generator.
            self._renew()
        self._state["state"]["key"][1] = position
        self._rng.bit_generator.state = self._state

    def call(self, element: Any) -> Any:
        return self._fn(element, self._rng)


@dataclass(frozen=True, eq=False)
class Enumerate(Unary):
    name = "enumerate"

    def open(self, context: Context) -> Node:
        return _Numbering(context.open(self.input))


class _Numbering(Node):
    def __init__(self, source: Node) -> None:
        self.inputs = (source,)

    def get(self, positions: Positions) -> Chunk:
        chunk = self.inputs[0].get(positions)
        pairs = zip(as_array(positions).tolist(), chunk.elements)
        return Chunk([p[1] if type(p[1]) is Failure else p for p in pairs], chunk.origins)


@dataclass(frozen=True, eq=False)
class WithSeed(Unary):
    """Seeds the ops before it, overriding an earlier `with_seed`, and the ops after it."""

    name = "with_seed"
    settings = ("seed",)
    timed = False
    one_to_one = True

    seed: int

    @cached_property
    def inherited_seed(self) -> int:
        return self.seed

    def open(self, context: Context) -> Node:
        if context.seed is None:
            context = context._replace(seed=self.seed)
        return context.open(self.input)
