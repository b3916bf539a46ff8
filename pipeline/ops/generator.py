"""`from_generator`, which also reads the iterators that `flat_map` is given."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from feedline.pipeline.calls import Caller, Pulled
from feedline.pipeline.chunk import Chunk
from feedline.pipeline.context import Context
from feedline.pipeline.op import Json, Node, Op
from feedline.pipeline.stream import Stream

_SKIPPED_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Generator(Op):
    """What `fn()` yields. A restore calls it again and skips."""

    name = "from_generator"
    positional = False

    fn: Callable[[], Iterable[Any]]

    def open(self, context: Context) -> Node:
        return _Generating(self, context)


@dataclass(frozen=True, eq=False)
class Returned(Generator):
    """An iterable that the function of `outer` returned. Errors name that op."""

    outer: Op

    @property
    def function(self) -> Any:
        return self.outer.function

    @property
    def label(self) -> str:
        return self.outer.label


class _Generating(Stream):
    def __init__(self, op: Generator, context: Context) -> None:
        super().__init__(context)
        self._fn = op.fn
        self._number = context.source_number(op)
        self._caller = Caller(op, context)
        self._source = Pulled(_lazily(op.fn))

    def read(self, count: int) -> Chunk | None:
        start = self._source.count
        elements = self._caller.pull(self._source, count, lambda i: (self._number, i, 0))
        if not elements:
            return None
        return Chunk.from_source(self._number, range(start, self._source.count), elements)

    def snapshot(self) -> Json:
        return self._source.count

    def restore(self, snapshot: Json) -> None:
        if snapshot < self._source.count:
            self._source = Pulled(_lazily(self._fn))
        while (behind := snapshot - self._source.count) and self.read(
            min(behind, _SKIPPED_AT_ONCE)
        ):
            self._runtime.check()


def _lazily(fn: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    yield from fn()
