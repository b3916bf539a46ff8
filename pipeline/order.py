"""The merged order of a job's lanes."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from feedline.pipeline.chunk import Positions, as_array, compact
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
        index = self._phase_at(position)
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

    def split(self, positions: Positions) -> list[tuple[Positions, Positions]]:
        """For each lane: its positions among the job's `positions`, and their places in those."""
        found: list[tuple[Positions, Positions]] = [(range(0), range(0))] * self._width
        if period := self._period(positions):
            lanes, inner = self.locate(as_array(positions[: 2 * period]))
            firsts, steps = inner[:period].tolist(), (inner[period:] - inner[:period]).tolist()
            for place, (lane, first, step) in enumerate(zip(lanes.tolist(), firsts, steps)):
                places = range(place, len(positions), period)
                found[lane] = range(first, first + step * len(places), step), places
            return found
        lanes, inner = self.locate(as_array(positions))
        by_lane = np.argsort(lanes.astype(np.int16), kind="stable")
        ends = np.bincount(lanes, minlength=self._width).cumsum().tolist()
        for lane, (begin, end) in enumerate(zip([0, *ends], ends)):
            if begin < end:
                found[lane] = compact(inner[by_lane[begin:end]]), compact(by_lane[begin:end])
        return found

    def _period(self, positions: Positions) -> int:
        """After how many positions the lanes repeat, if each has one in that time; or else 0."""
        if not isinstance(positions, range) or not positions or positions.step % self._block:
            return 0
        live = self.live(positions[0])
        period = live // math.gcd(live, positions.step // self._block)
        steady = self._phase_at(positions[0]) == self._phase_at(positions[-1])
        return period if steady and len(positions) >= 2 * period else 0

    def _phase_at(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position // self._block) - 1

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
