"""Directed interleave: `choose_from_datasets` and `sample_from_datasets`."""

import bisect
import operator
from abc import abstractmethod
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Failure, Positions, as_array, split_at
from feedline.pipeline.context import Context
from feedline.pipeline.op import Combining, Json, Node, Op
from feedline.pipeline.ops.schedule import Chosen, Place, Sampled, Schedule, Steps
from feedline.pipeline.ops.selectors import BLOCK
from feedline.pipeline.stream import Stream

_RECENT_BLOCKS = 16
_SHARED_BLOCKS = 256
_CACHED_BLOCKS = 1024
_LONG_STEP = 32 * BLOCK
_position = operator.attrgetter("position")


@dataclass(frozen=True, eq=False)
class Mix(Combining):
    stop_on_empty_dataset: bool

    @abstractmethod
    def schedule(self, nodes: list[Node], context: Context) -> Schedule: ...

    def open(self, context: Context) -> Node:
        nodes = [context.open(op) for op in self.branches]
        schedule = self.schedule(nodes, context)
        if self.indexed:
            return _Looking(self, schedule, context)
        return _Playing(schedule, nodes, context)

    def _outlasts(self, ops: list[Op]) -> bool:
        return (all if self.stop_on_empty_dataset else any)(op.endless for op in ops)


@dataclass(frozen=True, eq=False)
class Choose(Mix):
    """The last branch is the selector."""

    name = "choose_from_datasets"
    settings = ("stop_on_empty_dataset",)

    @cached_property
    def endless(self) -> bool:
        return self.branches[-1].endless and self._outlasts(list(self.branches[:-1]))

    @cached_property
    def length(self) -> int | None:
        return self.branches[-1].length if all(op.endless for op in self.branches[:-1]) else None

    def schedule(self, nodes: list[Node], context: Context) -> Schedule:
        return Chosen(nodes[:-1], self.stop_on_empty_dataset, nodes[-1], Caller(self, context))


@dataclass(frozen=True, eq=False)
class Sample(Mix):
    """Every weight is above 0: an input that would never be read is left out."""

    name = "sample_from_datasets"
    settings = ("weights", "seed", "stop_on_empty_dataset")

    weights: tuple[float, ...]
    seed: int | None

    @cached_property
    def endless(self) -> bool:
        return self._outlasts(list(self.branches))

    @cached_property
    def length(self) -> int | None:
        known = [op.length for op in self.branches if op.length is not None]
        whole = len(known) == len(self.branches) and not self.stop_on_empty_dataset
        return sum(known) if whole else None

    def schedule(self, nodes: list[Node], context: Context) -> Schedule:
        key = context.key(self, self.seed)
        return Sampled(nodes, self.stop_on_empty_dataset, self.weights, key)


class _Playing(Stream):
    def __init__(self, schedule: Schedule, nodes: list[Node], context: Context) -> None:
        super().__init__(context)
        self._schedule = schedule
        self._nodes = nodes
        self._place = schedule.start

    def read(self, count: int) -> Chunk | None:
        if self._place.ended:
            return None
        steps, self._place = self._schedule.step(self._place, count)
        return steps.fetch(self._schedule.inputs)

    def snapshot(self) -> Json:
        return [list(self._place), [node.save() for node in self._nodes]]

    def restore(self, snapshot: Json) -> None:
        position, turn, counts, dry, idle, ended = snapshot[0]
        self._place = Place(position, turn, tuple(counts), tuple(dry), idle, ended)
        for node, state in zip(self._nodes, snapshot[1]):
            node.load(state)


class _Looking(Node):
    """Finds any position from the nearest known place. Only the selector is ever scanned."""

    def __init__(self, op: Mix, schedule: Schedule, context: Context) -> None:
        self._schedule = schedule
        self._length = op.length
        self._runtime = context.run.runtime
        self._places = [schedule.start]
        self._recent: deque[Place] = deque(maxlen=_RECENT_BLOCKS)
        self._goes_back = False  # As under a shuffle. Until then, little is worth keeping.
        self._blocks: OrderedDict[Place, tuple[Steps, Place]] = OrderedDict()
        self._most_blocks = _RECENT_BLOCKS
        if context.lanes > 1 and context.outer is None and isinstance(op, Sample):
            # Every lane goes through the whole schedule to find its share.
            name = op, context.epoch, context.seed, context.salt
            self._blocks = self._runtime.schedules.setdefault(name, self._blocks)
            self._most_blocks = _SHARED_BLOCKS

    def _find(self, position: int) -> tuple[Place, Steps | None]:
        """The block that holds `position` and its start, or the end of the mix."""
        nearest = bisect.bisect_right(self._places, position, key=_position)
        place = self._places[nearest - 1]
        # `size` looks a little ahead of `get`, which is not going back.
        if recent := [each for each in self._recent if each.position <= position]:
            place = max(place, *recent, key=_position)
        elif self._recent:
            self._goes_back = True
        while not (place := self._leap(place, position)).ended:
            self._runtime.check()
            if position - place.position >= _LONG_STEP and isinstance(self._schedule, Chosen):
                after = self._schedule.step(place, _LONG_STEP)[1]
            else:
                steps, after = self._block(place)
                if position < after.position:
                    if place not in self._recent:
                        self._recent.append(place)
                    return place, steps
            self._remember(place, after)
            place = after
        return place, None

    def _leap(self, place: Place, position: int) -> Place:
        near = position - place.position < 2 * BLOCK and place in self._blocks
        return place if near else self._schedule.leap(place, position)

    def _block(self, place: Place) -> tuple[Steps, Place]:
        if place not in self._blocks:
            self._blocks[place] = self._schedule.step(place, BLOCK)
            if len(self._blocks) > (_CACHED_BLOCKS if self._goes_back else self._most_blocks):
                self._blocks.popitem(last=False)
        return self._blocks[place]

    def _remember(self, before: Place, place: Place) -> None:
        """Keeps the places that no leap can find again, ever fewer as the mix gets longer."""
        index = bisect.bisect_right(self._places, place.position, key=_position)
        last = self._places[index - 1]
        gap = last.position >> (14 if self._goes_back else 7)
        far = isinstance(self._schedule, Chosen) and place.position - last.position > gap
        turning = index == len(self._places) and (place.dry != before.dry or place.ended)
        if far or (turning and place != last):
            self._places.insert(index, place)

    def get(self, positions: Positions) -> Chunk:
        which, where = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        failures: list[Failure] = []
        while len(positions):
            place, steps = self._find(int(positions[0]))
            if steps is None:
                break
            here, positions = split_at(positions, place.position + len(steps.which))
            rows = as_array(here) - place.position
            which.append(steps.which[rows])
            where.append(steps.where[rows] + len(failures) * (which[-1] == len(place.counts)))
            failures += steps.failures
        steps = Steps(np.concatenate(which), np.concatenate(where), failures)
        return steps.fetch(self._schedule.inputs)

    def size(self, cap: int) -> int:
        if self._length is not None or cap == 0:
            return min(self._length or 0, cap)
        place, steps = self._find(cap - 1)
        return place.position if steps is None else cap
