"""`shuffle`: a keyed permutation of positions within each window."""

from dataclasses import dataclass

import numpy as np

from feedline.pipeline import keys
from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.chunk import Chunk, Positions, as_array, end_of, split_at
from feedline.pipeline.context import Context
from feedline.pipeline.op import Node, Unary, gather
from feedline.pipeline.ops.sources import Source
from feedline.pipeline.stream import Reading


@dataclass(frozen=True, eq=False)
class Shuffle(Unary):
    name = "shuffle"
    settings = ("buffer_size", "seed")

    buffer_size: int | None
    seed: int | None

    def key(self, context: Context) -> int:
        return context.key(self, self.seed)

    @staticmethod
    def window_key(key: int, start: int) -> int:
        return keys.derive(key, start)

    def open(self, context: Context) -> Node:
        source, key = context.open(self.input), self.key(context)
        window = self.buffer_size or MAX_POSITION
        if self.indexed:
            return _Permuting(source, window, key, isinstance(self.input, Source))
        return _Buffering(context, source, window, key)


class _Permuting(Node):
    def __init__(self, source: Node, window: int, key: int, any_order: bool) -> None:
        self.inputs = (source,)
        self._any_order = any_order
        self._window = window
        self._key = key

    def get(self, positions: Positions) -> Chunk:
        window = self._window
        end = self.size(-(-end_of(positions) // window) * window)
        positions = split_at(positions, end)[0]
        parts = [np.empty(0, np.int64)]
        while len(positions):
            start = int(positions[0]) // window * window
            here, positions = split_at(positions, start + window)
            key, size = Shuffle.window_key(self._key, start), min(window, end - start)
            parts.append(start + keys.permute(key, size, as_array(here) - start))
        wanted = parts[1] if len(parts) == 2 else np.concatenate(parts)
        return self.inputs[0].get(wanted) if self._any_order else gather(self.inputs[0], wanted)

    def pass_over(self, position: int) -> None:
        pass


class _Buffering(Reading):
    def __init__(self, context: Context, source: Node, window: int, key: int) -> None:
        super().__init__(context, source)
        self._window = window
        self._key = key

    def read(self, count: int) -> Chunk | None:
        positions, chunk = self.next_input(self._window)
        if not positions:
            return None
        key = Shuffle.window_key(self._key, positions.start)
        return chunk.take(keys.permute(key, len(chunk), np.arange(len(chunk))))
