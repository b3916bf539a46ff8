"""How many lanes a stream gets by default. This depends on the pipeline alone."""

from typing import NamedTuple

from feedline.pipeline.op import Op
from feedline.pipeline.ops.batch import Batch
from feedline.pipeline.ops.group import Windows
from feedline.pipeline.ops.interleave import Interleave
from feedline.pipeline.ops.pack import Pack
from feedline.pipeline.ops.repeat import Repeat
from feedline.pipeline.ops.shuffle import Shuffle
from feedline.pipeline.readers.reader import Reader

DEFAULT_LANES = 64
_SHUFFLED_ELEMENTS = 65536
_GROUPED_SHARE = 0.2
"""Of the data, in the open groups of all lanes. On average half of that is left over."""
_FEW_LANES = 4
_SAVED_LEFTOVERS = 8192
# What cannot be known without running the pipeline is assumed.
_RECORDS_PER_PIECE = 1000
_OPEN_WINDOWS = 16
_WINDOW_SIZE = 64
_UNKNOWN_LENGTH = 10**6


class Size(NamedTuple):
    """A guess at one repetition of an op: what can be handed out to lanes, and its elements."""

    pieces: int
    elements: int


def size_of(op: Op) -> Size:
    if op.indexed and op.length is not None and not isinstance(op, Repeat):
        return Size(op.length, op.length)
    sizes = [size_of(upstream) for upstream in op.inputs] or [Size(1, _UNKNOWN_LENGTH)]
    pieces, elements = max(s.pieces for s in sizes), sum(s.elements for s in sizes)
    if isinstance(op, Reader):
        return Size(max(1, pieces), op.records)
    if isinstance(op, Interleave) and not isinstance(op.input, Windows):
        return Size(max(1, pieces // op.cycle_length), elements * _RECORDS_PER_PIECE)
    if isinstance(op, Batch):
        elements = -(-elements // op.n)
        return Size(min(pieces, elements) if op.indexed else pieces, elements)
    return Size(pieces, elements // _WINDOW_SIZE + 1 if isinstance(op, Windows) else elements)


def default_lanes(root: Op) -> tuple[int, str]:
    """The number, and what limits it."""
    limits = [
        (DEFAULT_LANES, "that is the default at most"),
        (max(1, size_of(root).pieces), "the input has no more pieces to hand out"),
    ]
    _add_limits(root, 1, limits)
    return min(limits, key=lambda limit: limit[0])


def _add_limits(op: Op, repetitions: int, limits: list[tuple[int, str]]) -> None:
    if op.indexed:
        return
    if isinstance(op, Shuffle):
        most = max(2, _SHUFFLED_ELEMENTS // (op.buffer_size or 1))
        limits.append((_power_of_two(most), f"each lane fills the buffer of {op.label}"))
    if isinstance(op, Batch | Windows | Pack):
        # Leftovers are not computed again, so on small data a few lanes are worth their share.
        groups = size_of(op.input).elements // _open_elements(op)
        most = max(int(groups * _GROUPED_SHARE), min(groups // 2, _FEW_LANES))
        most = groups if op.endless else most  # None are left over; a lane must just fill a group.
        most = min(most, _SAVED_LEFTOVERS // repetitions)
        limits.append((_power_of_two(most), f"each lane has leftovers at {op.label}"))
    if isinstance(op, Repeat):
        repetitions *= op.count or 1
    for upstream in op.inputs:
        _add_limits(upstream, repetitions, limits)


def _open_elements(op: Batch | Windows | Pack) -> int:
    if isinstance(op, Batch):
        return op.n
    if isinstance(op, Pack):
        return 4
    if op.buckets:
        held = sum(op.buckets[1]) * op.buckets[2]
    else:
        held = _OPEN_WINDOWS * (op.window_size or _WINDOW_SIZE)
    return min(held, op.max_buffered or held)


def _power_of_two(most: int) -> int:
    """Such counts divide evenly among the usual numbers of executors."""
    return 1 << max(most, 1).bit_length() - 1
