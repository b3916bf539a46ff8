"""`group_by_window`: one op collects windows by key, and an interleave reduces them."""

import functools
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.pipeline import checks
from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Failure, Positions
from feedline.pipeline.context import Context, Entry
from feedline.pipeline.errors import DivergenceError
from feedline.pipeline.gathering import Gathering, HandingOver
from feedline.pipeline.op import Json, Node
from feedline.pipeline.tape import chunk_of, entries_of, positions_of
from feedline.pipeline.trees import is_tensor

Key = int | str
_REMEMBERED_SIZES = 4096


@dataclass(frozen=True, eq=False)
class Windows(HandingOver):
    """Pairs of a key and a list of elements that have it."""

    settings = ("window_size", "max_buffered", "buckets")

    fn: Callable[[Any], Any]
    window_size: int | None
    window_size_func: Callable[[Key], Any] | None
    max_buffered: int | None
    buckets: tuple[tuple[int, ...], tuple[int, ...], int] | None = None
    """For `bucket_by_sequence_length`: the boundaries, the batch sizes and the batches per step."""

    @property
    def name(self) -> str:
        return "bucket_by_sequence_length" if self.buckets else "group_by_window"

    def open(self, context: Context) -> Node:
        return _Grouping(self, context)


class _Grouping(Gathering):
    def __init__(self, op: Windows, context: Context) -> None:
        super().__init__(op, context)
        self._op = op
        self._caller = Caller(op, context)
        self._size_caller = Caller(op, context, op.window_size_func)
        self._sizes: OrderedDict[Key, int] = OrderedDict()
        # Oldest first. A plain dict would be slow to give its first key after many deletions.
        self._windows: OrderedDict[Key, tuple[int, list[Entry]]] = OrderedDict()
        self._count = 0

    def add(self, positions: Positions, chunk: Chunk) -> Chunk:
        keys = self._caller.each(self._op.fn, chunk, positions)
        if not {int, str}.issuperset(map(type, keys)):
            keys = self._caller.each(_as_key, Chunk(keys, chunk.origins), positions)
        output: list[Entry] = []
        windows, limit = self._windows, self._op.max_buffered
        for entry, key in zip(entries_of(positions, chunk), keys):
            window = None if type(key) is Failure else windows.get(key)
            if window is None:
                size = key if type(key) is Failure else self._size(key, entry)
                if isinstance(size, Failure):
                    output.append((entry[0], size, entry[2]))
                    continue
                window = windows[key] = (size, [])
            window[1].append(entry)
            self._count += 1
            if len(window[1]) == window[0]:
                output.append(self._emit(key))
            elif limit is not None and self._count > limit:
                output.append(self._emit(next(iter(windows))))
        return chunk_of(output)

    def _size(self, key: Key, entry: Entry) -> int | Failure:
        size = self._op.window_size or self._sizes.get(key)
        if size is None:
            ask = functools.partial(_checked_size, self._op.window_size_func)
            (found,) = self._size_caller.each(
                ask, Chunk.of([key], [entry[2]]), np.array([entry[0]])
            )
            if type(found) is Failure:
                return found
            size = self._sizes[key] = int(found)
            if len(self._sizes) > _REMEMBERED_SIZES:
                self._sizes.popitem(last=False)
        return size

    def _emit(self, key: Key) -> Entry:
        _, entries = self._windows.pop(key)
        self._count -= len(entries)
        position, _, origin = entries[-1]
        return position, (key, [entry[1] for entry in entries]), origin

    def flush(self) -> Chunk:
        in_order = sorted(self._windows, key=lambda key: (isinstance(key, str), key))
        if buckets := self._op.buckets:  # Those too small for a step would shift the others.
            in_order.sort(key=lambda key: len(self._windows[key][1]) < buckets[2])
        return chunk_of([self._emit(key) for key in in_order])

    def held(self) -> Iterable[Entry]:
        return [entry for _, entries in self._windows.values() for entry in entries]

    def hold(self, entries: list[Entry], detail: Json) -> None:
        self._windows, self._count = OrderedDict(), 0
        if entries and len(self.add(positions_of(entries), chunk_of(entries))):
            raise DivergenceError


def _as_key(value: Any) -> Key:
    plain = value
    if (isinstance(value, np.generic | np.ndarray) or is_tensor(value)) and value.ndim == 0:
        plain = value.item()
    if not isinstance(plain, int | str):
        raise TypeError(f"A key must be an int or a string, not {reprlib.repr(value)}.")
    return int(plain) if isinstance(plain, int) else plain


def _checked_size(fn: Any, key: Key) -> int:
    return checks.integer(f"The window size for key {key!r}", fn(key), minimum=1)
