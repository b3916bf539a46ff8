"""Many small elements travel in short pickles, each opened just before it is needed.

A segment of 64 lanes that was opened all at once would be far larger than the processor's cache,
and its elements would cost the trainer three times as much.
"""

import io
import pickle
from typing import Any, NoReturn

import numpy as np

from feedline.transport.buffers import Outgoing

RUN = 128
"""The fewest elements in a pickle."""
_MOST_RUNS = 16


class NotPlainError(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:  # Never asked about built-in types.
        raise NotPlainError


def packed(values: list[Any]) -> tuple[Outgoing, list[int], int, int]:
    """The arguments of `Runs`, for values that are made of built-in types only."""
    file, ends = io.BytesIO(), [0]
    pickler = _PlainPickler(file, protocol=5)
    # Without a memo, which only containers need.
    pickler.fast = type(values[0]) is str and set(map(type, values)) == {str}
    run = RUN * max(1, len(values) // (_MOST_RUNS * RUN))
    for start in range(0, len(values), run):
        pickler.dump(values[start : start + run])
        pickler.clear_memo()
        ends.append(file.tell())
    return Outgoing.of(file.getbuffer()), ends, run, len(values)


class Runs:
    """Gives lists by consecutive slices. It is quickest from first to last."""

    def __init__(self, data: Any, ends: list[int], run: int, count: int) -> None:
        self._data, self._ends = np.frombuffer(data, np.uint8).data, ends
        self._run, self._count = run, count
        self._last: tuple[int, list[Any]] = (-1, [])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> list[Any]:
        start, stop, _ = part.indices(self._count)
        values: list[Any] = []
        for number in range(start // self._run, -(-stop // self._run)):
            if self._last[0] != number:
                begin, end = self._ends[number : number + 2]
                self._last = number, pickle.loads(self._data[begin:end])
            run, first = self._last[1], number * self._run
            whole = start <= first and first + len(run) <= stop
            values += run if whole else run[max(0, start - first) : stop - first]
        return values
