"""What picks an input for each turn of a mix: a dataset of choices, or weights."""

import functools
import reprlib
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from feedline.pipeline import keys
from feedline.pipeline.calls import Caller
from feedline.pipeline.chunk import Chunk, Failure
from feedline.pipeline.keys import Ints
from feedline.pipeline.op import Node

BLOCK = 1024
_ONE = 2**64


def read_choices(
    selector: Node, caller: Caller, turns: range, inputs: int
) -> tuple[Ints, list[Failure]]:
    """The input of each turn. A turn that fails gets the number `inputs`, and a failure."""
    chunk = selector.get(turns)
    values = chunk.elements
    if values and {int, np.int64, np.int32}.issuperset(map(type, values)):
        if min(values) >= 0 and max(values) < inputs:
            return np.array(values, np.int64), []
    values = caller.each(functools.partial(_as_choice, inputs), Chunk(values, chunk.origins), turns)
    failures = [value for value in values if type(value) is Failure]
    return np.array([inputs if type(v) is Failure else v for v in values], np.int64), failures


def _as_choice(inputs: int, value: Any) -> int:
    choice = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(choice, bool) or not isinstance(choice, int):
        raise TypeError(f"A choice must be an integer, not {reprlib.repr(value)}.")
    if not 0 <= choice < inputs:
        raise ValueError(f"The choice {choice} is not in range({inputs}), the number of datasets.")
    return choice


class Draws:
    """Weighted draws for which the counts before any block take no scan to find.

    Each input takes its share, rounded with a random offset, of the turns that the inputs
    before it leave. That fixes what each block of turns holds, and a hash shuffles the block.
    """

    def __init__(self, weights: Sequence[float], key: int) -> None:
        self._key = key
        self._shares = []
        left = sum(map(Fraction, weights), Fraction())
        for index, weight in enumerate(map(Fraction, weights)):
            self._shares.append(
                (int(weight / left * _ONE) if weight else 0, keys.derive(key, index))
            )
            left -= weight
        self._block = (-1, np.empty(0, np.int64))

    def counts(self, block: int) -> Ints:
        """How often each input was drawn before `block`."""
        counts, turns = [], block * BLOCK
        for share, offset in self._shares:
            counts.append((turns * share + offset) // _ONE)
            turns -= counts[-1]
        return np.array(counts, np.int64)

    def read(self, turns: range) -> Ints:
        first = turns.start // BLOCK
        blocks = [self._draw(block) for block in range(first, -(-turns.stop // BLOCK))]
        return np.concatenate(blocks)[turns.start - first * BLOCK :][: len(turns)]

    def _draw(self, block: int) -> Ints:
        if self._block[0] != block:
            drawn = np.arange(len(self._shares)).repeat(self.counts(block + 1) - self.counts(block))
            order = keys.permute(keys.derive(self._key, "block", block), BLOCK, np.arange(BLOCK))
            self._block = (block, drawn[order])
        return self._block[1]
