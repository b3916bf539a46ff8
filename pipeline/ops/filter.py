"""`filter`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Failure, failures_in
from feedline.pipeline.context import Context
from feedline.pipeline.op import Node, Unary
from feedline.pipeline.stream import Reading


@dataclass(frozen=True, eq=False)
class Filter(Unary):
    name = "filter"
    positional = False

    fn: Callable[[Any], Any]

    def open(self, context: Context) -> Node:
        return _Filtering(self, context)


class _Filtering(Reading):
    def __init__(self, op: Filter, context: Context) -> None:
        super().__init__(context, context.open(op.input))
        self._fn = op.fn
        self._caller = Caller(op, context)

    def read(self, count: int) -> Chunk | None:
        positions, chunk = self.next_input(count)
        if not positions:
            return None
        elements = chunk.elements
        verdicts = self._caller.each(self._fn, chunk, positions)
        kinds = set(map(type, verdicts))
        if not kinds <= {bool, int, np.bool_, Failure}:
            # Asking for the truth of an array, say, can fail too.
            verdicts = self._caller.each(bool, Chunk(verdicts, chunk.origins), positions)
        if not kinds <= {bool, int, np.bool_}:
            elements = elements.copy()
            for index in failures_in(verdicts):
                elements[index] = verdicts[index]
        kept = np.fromiter(verdicts, bool, len(verdicts))
        return Chunk(list(compress(elements, verdicts)), chunk.origins.compress(kept, axis=0))
