"""The schedule of a mix: which position of which input stands at each of its own positions."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline.pipeline import keys
from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Failure, compact
from feedline.pipeline.keys import Ints
from feedline.pipeline.op import Node
from feedline.pipeline.ops.selectors import BLOCK, Draws, read_choices

_MAX_IDLE_TURNS = 2**22


class Place(NamedTuple):
    """A point in a schedule, after `position` elements and `turn` choices."""

    position: int
    turn: int
    counts: tuple[int, ...]
    """What was taken from each input."""
    dry: tuple[int, ...] = ()
    """The inputs found to be at their end."""
    idle: int = 0
    """Turns since the last element."""
    ended: bool = False


@dataclass
class Steps:
    """For each of some consecutive elements, its input and its position there."""

    which: Ints
    where: Ints
    failures: list[Failure] = field(default_factory=list)
    """An input one past the last, for the turns whose choice failed."""

    def fetch(self, inputs: Sequence[Node]) -> Chunk:
        order = np.argsort(self.which, kind="stable")
        numbers, starts = np.unique(self.which[order], return_index=True)
        chunks = []
        for number, where in zip(numbers.tolist(), np.split(self.where[order], starts[1:])):
            if number == len(inputs):
                chunks.append(Chunk.of([self.failures[i] for i in where.tolist()]))
            else:
                chunks.append(inputs[number].get(compact(where)))
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return Chunk.join(chunks).take(places)


class Schedule(ABC):
    def __init__(self, inputs: Sequence[Node], stop_on_empty: bool) -> None:
        self.inputs = inputs
        self.stop_on_empty = stop_on_empty
        self.start = Place(0, 0, (0,) * len(inputs))

    @abstractmethod
    def step(self, place: Place, turns: int) -> tuple[Steps, Place]:
        """Plays up to `turns` turns."""

    def leap(self, place: Place, position: int) -> Place:
        """A later place, not beyond `position`, if one can be found without playing the turns."""
        return place

    def _assign(self, place: Place, which: Ints) -> tuple[Ints, Ints]:
        """For each turn, the position in its input, and whether the input is that long."""
        wanted = np.bincount(which, minlength=len(self.inputs) + 1)
        before = np.array([*place.counts, 0])
        where = np.empty_like(which)
        offsets = (before - wanted.cumsum() + wanted).repeat(wanted)
        where[np.argsort(which, kind="stable")] = np.arange(len(which)) + offsets
        sizes = before + wanted
        for number in np.flatnonzero(wanted[:-1]).tolist():
            sizes[number] = self.inputs[number].size(int(sizes[number]))
        return where, where < sizes[which]

    def _advance(self, place: Place, which: Ints, turns: int) -> Place:
        taken = np.bincount(which, minlength=len(self.inputs))[: len(self.inputs)]
        return place._replace(
            position=place.position + len(which),
            turn=place.turn + turns,
            counts=tuple((taken + place.counts).tolist()),
        )


class Chosen(Schedule):
    """Follows a dataset of choices."""

    def __init__(
        self, inputs: Sequence[Node], stop_on_empty: bool, selector: Node, caller: Caller
    ) -> None:
        super().__init__(inputs, stop_on_empty)
        self._selector = selector
        self._caller = caller

    def step(self, place: Place, turns: int) -> tuple[Steps, Place]:
        span = range(place.turn, place.turn + turns)
        which, failures = read_choices(self._selector, self._caller, span, len(self.inputs))
        where, found = self._assign(place, which)
        ended, dry = len(which) < turns, list(place.dry)
        if not found.all():
            missed = np.flatnonzero(~found)
            for turn in np.sort(missed[np.unique(which[missed], return_index=True)[1]]).tolist():
                dry += {int(which[turn])}.difference(dry)
                if self.stop_on_empty or len(dry) == len(self.inputs):
                    found[turn:], ended = False, True
                    break
        hits = np.flatnonzero(found)
        idle = turns - 1 - int(hits[-1]) if len(hits) else place.idle + turns
        steps = Steps(which[hits], where[hits], failures)
        if idle > _MAX_IDLE_TURNS and not ended:
            message = "choose_from_datasets keeps choosing only datasets that have ended."
            failure = Failure(ValueError(f"{message} Pass stop_on_empty_dataset=True."), fatal=True)
            steps, ended = Steps(np.array([len(self.inputs)]), np.array([0]), [failure]), True
        place = self._advance(place, steps.which, turns)
        return steps, place._replace(dry=tuple(dry), idle=idle, ended=ended)


class Sampled(Schedule):
    """Draws by weight. When an input ends, the draws start afresh among the others."""

    def __init__(
        self, inputs: Sequence[Node], stop_on_empty: bool, weights: Sequence[float], key: int
    ) -> None:
        super().__init__(inputs, stop_on_empty)
        self._weights = weights
        self._key = key
        self._phase: tuple[tuple[int, ...], Draws] | None = None

    def _draws(self, place: Place) -> Draws:
        if self._phase is None or self._phase[0] != place.dry:
            dry = set(place.dry)
            weights = [0 if i in dry else weight for i, weight in enumerate(self._weights)]
            self._phase = (place.dry, Draws(weights, keys.derive(self._key, len(dry))))
        return self._phase[1]

    def step(self, place: Place, turns: int) -> tuple[Steps, Place]:
        which = self._draws(place).read(range(place.turn, place.turn + turns))
        where, found = self._assign(place, which)
        count = turns if found.all() else int(found.argmin())
        after = self._advance(place, which[:count], count)
        if count < turns:
            dry = (*place.dry, int(which[count]))
            ended = self.stop_on_empty or len(dry) == len(self._weights)
            after = after._replace(turn=0, dry=dry, ended=ended)
        return Steps(which[:count], where[:count]), after

    def leap(self, place: Place, position: int) -> Place:
        first, inside = divmod(place.turn, BLOCK)
        blocks = (position - place.position) // BLOCK
        if inside or not blocks or place.ended:
            return place
        draws = self._draws(place)
        base = np.array(place.counts) - draws.counts(first)

        def overruns(block: int) -> bool:
            counts = (base + draws.counts(first + block)).tolist()
            return any(n and node.size(n) < n for node, n in zip(self.inputs, counts))

        if overruns(blocks):
            blocks = bisect.bisect_left(range(blocks), True, key=overruns) - 1
        return place._replace(
            position=place.position + blocks * BLOCK,
            turn=place.turn + blocks * BLOCK,
            counts=tuple((base + draws.counts(first + blocks)).tolist()),
        )
