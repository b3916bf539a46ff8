"""`zip`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feedline.pipeline.chunk import SOURCE_BITS, Chunk, Positions, failures_in
from feedline.pipeline.context import Context
from feedline.pipeline.op import Combining, Node, existing


@dataclass(frozen=True, eq=False)
class Zip(Combining):
    name = "zip"

    @cached_property
    def endless(self) -> bool:
        return all(op.endless for op in self.branches)

    @cached_property
    def length(self) -> int | None:
        lengths = [op.length for op in self.branches if not op.endless]
        known = [length for length in lengths if length is not None]
        return min(known) if known and len(known) == len(lengths) else None

    def open(self, context: Context) -> Node:
        return _Zipping([context.open(op) for op in self.branches])


class _Zipping(Node):
    def __init__(self, inputs: list[Node]) -> None:
        self.inputs = inputs

    def get(self, positions: Positions) -> Chunk:
        positions = existing(self, positions)
        chunks = [node.get(positions) for node in self.inputs]
        tuples: list[Any] = list(zip(*(chunk.elements for chunk in chunks)))
        origins = chunks[0].origins.copy()
        for chunk in chunks:
            for index in failures_in(chunk.elements):
                if type(tuples[index]) is tuple or chunk.elements[index].fatal:
                    tuples[index] = chunk.elements[index]
        for chunk in chunks[1:]:
            origins[:, 0] += chunk.fold_origins() << SOURCE_BITS
        return Chunk(tuples, origins)

    def size(self, cap: int) -> int:
        for node in self.inputs:
            cap = node.size(cap)
        return cap
