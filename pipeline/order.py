"""The merged order of a job's lanes."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from feedline.pipeline.keys import Ints


@dataclass(frozen=True)
class _Phase:
    """A stretch in which no lane ends. `start` and `round` count blocks."""

    start: int
    round: int
    lanes: Ints


class Order:
    """Round-robin over the lanes that have not ended, a block at a time; then the closing lane.

    A lane without a known length is taken to go on, so the order is right as far as every lane
    proves to be as long as `counts` says.
    """

    def __init__(self, lanes: int, block: int, closing: bool, lengths: Mapping[int, int]) -> None:
        self._width = lanes + closing
        self._block = block
        self._phases: list[_Phase] = []
        blocks = np.array([-(-lengths.get(lane, 2**62) // block) for lane in range(lanes)])
        start = round_ = 0
        for last in np.unique(blocks).tolist():
            live = np.flatnonzero(blocks >= last)
            if last > round_:
                self._phases.append(_Phase(start, round_, live))
            start, round_ = start + (last - round_) * len(live), last
        if closing and all(lane in lengths for lane in range(lanes)):
            self._phases.append(_Phase(start, 0, np.array([lanes])))
        self._starts = [phase.start for phase in self._phases]
        self.total = sum(lengths.values()) if len(lengths) == self._width else None

    def live(self, position: int) -> int:
        """How many lanes take turns at `position`."""
        index = bisect.bisect_right(self._starts, position // self._block) - 1
        return len(self._phases[index].lanes) if index >= 0 else 1

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The lane of each of the job's ascending positions, and the position in that lane."""
        blocks, offsets = np.divmod(positions, self._block)
        lanes, rounds = np.empty_like(positions), np.empty_like(positions)
        cuts = [*np.searchsorted(blocks, self._starts).tolist(), len(positions)]
        for phase, first, last in zip(self._phases, cuts, cuts[1:]):
            if first < last:
                passed, turn = np.divmod(blocks[first:last] - phase.start, len(phase.lanes))
                lanes[first:last], rounds[first:last] = phase.lanes[turn], phase.round + passed
        return lanes, rounds * self._block + offsets

    def counts(self, position: int) -> list[int]:
        """How many elements of each lane come before `position`."""
        counts = np.zeros(self._width, np.int64)
        for phase, end in zip(self._phases, [*self._starts[1:], position]):
            inside = min(position, end * self._block) - phase.start * self._block
            if inside <= 0:
                break
            rounds, rest = divmod(inside, len(phase.lanes) * self._block)
            extra = np.clip(rest - np.arange(len(phase.lanes)) * self._block, 0, self._block)
            counts[phase.lanes] += rounds * self._block + extra
        return counts.tolist()
