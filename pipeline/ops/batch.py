"""`batch` and `padded_batch`."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.pipeline.calls import Caller
from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.chunk import Chunk, Positions, as_array, failures_in
from feedline.pipeline.collate import Collate, Padding, stack
from feedline.pipeline.context import Context
from feedline.pipeline.op import Node, Op, Unary, existing
from feedline.pipeline.rows import Rows


@dataclass(frozen=True, eq=False)
class Batch(Unary):
    settings = ("n", "drop_remainder")

    n: int
    drop_remainder: bool
    fn: Collate | None = None
    padding: Padding | None = None

    @property
    def name(self) -> str:
        return "padded_batch" if self.padding else "batch"

    def length_from(self, length: int) -> int:
        return length // self.n if self.drop_remainder else -(-length // self.n)

    def open(self, context: Context) -> Node:
        return _Batching(self, context)


def _is_last(op: Op, root: Op) -> bool:
    """Whether nothing in the pipeline looks at what `op` gives."""
    while root.name in ("prefetch", "repeat", "take", "with_seed"):
        root = root.inputs[0]
    return root is op


class _Batching(Node):
    def __init__(self, op: Batch, context: Context) -> None:
        self.inputs = (context.open(op.input),)
        self._op = op
        self._caller = Caller(op, context)
        later = context.run.runtime.stacks_later if _is_last(op, context.run.root) else None
        own = functools.partial(stack, padding=op.padding, later=None if op.padding else later)
        self._collate = op.fn or own

    def get(self, positions: Positions) -> Chunk:
        n = self._op.n
        if self._op.drop_remainder or self._op.indexed:
            positions = existing(self, positions)
        chunk = self.inputs[0].get(self._rows(positions))
        items = chunk.elements if self._op.fn or self._op.padding else chunk.items
        if isinstance(items, Rows) and (batches := items.batched(n)):
            return Chunk(batches, chunk.origins[n - 1 :: n])
        starts = range(0, self._op.length_from(len(items)) * n, n)
        groups: list[Any] = [items[start : start + n] for start in starts]
        for index in reversed(failures_in(items[: len(groups) * n])):
            # The batch fails with its first failure, unless a later one must not be ignored.
            kept, failure = groups[index // n], chunk.elements[index]
            if type(kept) is list or failure.fatal or not kept.fatal:
                groups[index // n] = failure
        origins = chunk.origins[n - 1 :: n]
        if len(origins) < len(groups):
            origins = np.concatenate([origins, chunk.origins[-1:]])
        return Chunk(self._caller.each(self._collate, Chunk(groups, origins), positions), origins)

    def _rows(self, positions: Positions) -> Positions:
        n = self._op.n
        if isinstance(positions, range) and (positions.step == 1 or len(positions) == 1):
            return range(positions.start * n, (positions.start + len(positions)) * n)
        return (as_array(positions)[:, None] * n + np.arange(n)).ravel()

    def size(self, cap: int) -> int:
        return self._op.length_from(self.inputs[0].size(min(cap * self._op.n, MAX_POSITION)))

    def pass_over(self, position: int) -> None:
        self.inputs[0].pass_over(position * self._op.n)
