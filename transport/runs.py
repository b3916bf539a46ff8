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


class NotPlainError(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:  # Never asked about built-in types.
        raise NotPlainError


def packed(values: list[Any]) -> tuple[Outgoing, list[int], int]:
    """The arguments of `Runs`, for values that are made of built-in types only."""
    file, ends = io.BytesIO(), [0]
    pickler = _PlainPickler(file, protocol=5)
    # Without a memo, which only containers need.
    pickler.fast = type(values[0]) is str and set(map(type, values)) == {str}
    for start in range(0, len(values), RUN):
        pickler.dump(values[start : start + RUN])
        pickler.clear_memo()
        ends.append(file.tell())
    return Outgoing.of(file.getbuffer()), ends, len(values)


class Runs:
    """Gives lists by consecutive slices. It is quickest from first to last."""

    def __init__(self, data: Any, ends: list[int], count: int) -> None:
        self._data, self._ends, self._count = np.frombuffer(data, np.uint8).data, ends, count
        self._last: tuple[int, list[Any]] = (-1, [])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> list[Any]:
        start, stop, _ = part.indices(self._count)
        values: list[Any] = []
        for number in range(start // RUN, -(-stop // RUN)):
            if self._last[0] != number:
                begin, end = self._ends[number : number + 2]
                self._last = number, pickle.loads(self._data[begin:end])
            values += self._last[1][max(0, start - number * RUN) : stop - number * RUN]
        return values
