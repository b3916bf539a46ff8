"""A stretch of a consumer's elements, and how the replies of its lanes are merged."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from feedline.client.pieces import Piece
from feedline.pipeline import rows
from feedline.pipeline.chunk import Positions, as_array, pick, scale
from feedline.pipeline.op import Json
from feedline.pipeline.rows import Items, as_list
from feedline.transport.codec import Decoded
from feedline.transport.runs import RUN

_FEWEST_AT_ONCE = 4096


class Part(NamedTuple):
    """One lane's positions, their places in the segment, and what holds them."""

    positions: Positions
    places: Positions
    pieces: list[Piece]

    def elements(self) -> Decoded:
        pieces = self.pieces
        if len(pieces) == 1 and len(pieces[0].positions) == len(self.positions):
            return pieces[0].elements()
        held = np.concatenate([as_array(piece.positions) for piece in pieces])
        order = np.argsort(held, kind="stable")
        elements = list(chain.from_iterable(as_list(piece.elements()[:]) for piece in pieces))
        return pick(elements, order[np.searchsorted(held, as_array(self.positions), sorter=order)])


@dataclass
class Segment:
    """Whole steps. Once it is read, the order is certain up to its end."""

    span: range
    count: int = 0
    padded: bool = False
    """Whether its last element is padding."""
    parts: list[Part] = field(default_factory=list)
    saved: Json = None

    def lists(self) -> Iterator[tuple[Items, bool]]:
        """Its elements, so few at a time that they stay in the cache, and if the last one pads."""
        parts = [(part.places, part.elements()) for part in self.parts if len(part.places)]
        self.parts = []
        size = max(_FEWEST_AT_ONCE, RUN * len(parts))
        for start in range(0, self.count, size):
            stop = min(start + size, self.count)
            merged = _merged(parts, start, stop)
            if stop == self.count:
                parts.clear()
            yield merged, self.padded and stop == self.count


def _merged(parts: list[tuple[Positions, Decoded]], start: int, stop: int) -> Items:
    if len(parts) == 1:
        return parts[0][1][start:stop]
    slots: list[Positions] = []
    sources: list[Items] = []
    for places, source in parts:
        first, last = _count_below(places, start), _count_below(places, stop)
        if first < last:
            slots.append(scale(places[first:last], 1, -start))
            sources.append(source[first:last])
    if tables := rows.alike(sources):
        columns = zip(*(table.columns for table in tables))
        return tables[0].like([_placed(each, slots, stop - start) for each in columns])
    return _placed(list(map(as_list, sources)), slots, stop - start)  # type: ignore[no-any-return]


def _placed(sources: Sequence[Any], slots: list[Positions], count: int) -> Any:
    first = sources[0]
    merged: Any = [None] * count
    if is_array := type(first) is np.ndarray:
        merged = np.empty((count, *first.shape[1:]), np.result_type(*sources))
    for places, values in zip(slots, sources):
        if isinstance(places, range):
            merged[places.start : places.stop : places.step] = values
        elif is_array:
            merged[places] = values
        else:
            for place, value in zip(places.tolist(), values):
                merged[place] = value
    return merged


def _count_below(places: Positions, limit: int) -> int:
    if isinstance(places, range):
        return len(range(places.start, min(places.stop, limit), places.step))
    return bisect.bisect_left(places, limit)
