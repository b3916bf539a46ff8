"""The part of a Dataset that runs it: passes, epochs and saved states."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from feedline.pipeline import checks, planner, timing
from feedline.pipeline import state as states
from feedline.pipeline.op import Described, Op
from feedline.pipeline.op_table import slowest
from feedline.pipeline.passes import Pass, checked_state, exported
from feedline.pipeline.place import Progress

MAX_DEPTH = 100
MAX_OPS = 100_000


class Epochs(Described):
    def __init__(self, op: Op) -> None:
        depth, count = op.extent if op.inputs else (1, 1)
        if depth > MAX_DEPTH or count > MAX_OPS:
            raise ValueError(
                f"A pipeline may be {MAX_DEPTH} ops deep and have {MAX_OPS} ops, and this one is "
                f"{depth} deep and has {count}. Merge maps, or use flat_map over a list of inputs."
            )
        self._op = op

    @cached_property
    def _progress(self) -> Progress:
        """Made on demand, since the dataset of each window of a grouping op needs none."""
        return Progress()

    @cached_property
    def _signature(self) -> str:
        return states.signature_of(self._op)

    def __iter__(self) -> Pass:
        return Pass(self._op, self._progress, self._signature)

    def __len__(self) -> int:
        if self._op.length is None:
            why = "is endless" if self._op.endless else "must be read to find its length"
            raise TypeError(f"This dataset has no len(): it {why}.")
        return self._op.length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._op.label}>"

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next pass.

        >>> ds = Dataset.range(3)
        >>> ds.epoch, list(ds), ds.epoch
        (0, [0, 1, 2], 1)
        """
        return self._progress.epoch

    def set_epoch(self, n: int) -> None:
        """Makes the next pass epoch `n`. A loaded position is kept if it lies in that epoch.

        >>> ds = Dataset.range(100).shuffle()
        >>> first = list(ds)
        >>> ds.set_epoch(0)
        >>> list(ds) == first
        True
        """
        self._progress.set_epoch(checks.integer("The epoch", n))

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-serialisable dict: the position after the last element handed out.

        >>> ds, resumed = Dataset.range(4), Dataset.range(4)
        >>> next(iter(ds))
        0
        >>> resumed.load_state_dict(ds.state_dict())
        >>> list(resumed)
        [1, 2, 3]
        """
        # A loader shares its progress with the datasets made from it, whose ops the state pins.
        op = self._op if self._progress.current is None else self._progress.current.op
        signature = self._signature if op is self._op else states.signature_of(op)
        return exported(op, self._progress.state(), signature)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass start where `state_dict()` was called.

        >>> ds, resumed = Dataset.range(3), Dataset.range(3)
        >>> _ = list(ds)
        >>> resumed.load_state_dict(ds.state_dict())
        >>> resumed.epoch
        1
        """
        self._progress.load(checked_state(self._op, state, self._signature))

    def stats(self) -> dict[str, Any]:
        """For the latest pass: time and counts by op, and what `ignore_errors` dropped.

        >>> ds = Dataset.range(5).filter(bool)
        >>> list(ds), [(op["name"], op["elements"]) for op in ds.stats()["ops"]]
        ([1, 2, 3, 4], [('range', 5), ('filter(bool)', 4)])
        """
        current = self._progress.current
        if current is None:
            return {"dropped": 0, "slowest_op": None, "ops": []}
        ops = timing.Outline(current.op).table(current.runtime.tallies)
        return {"dropped": current.runtime.dropped, "slowest_op": slowest(ops), "ops": ops}

    def explain(self) -> None:
        """Prints how a cluster would run the pipeline: indexed or in how many lanes, and why.

        >>> Dataset.range(8).filter(bool).explain()
        A stream in 8 lanes, because the input has no more pieces to hand out.
          range(values=range(0, 8))
          filter(bool)  [stream]
        """
        print(planner.explanation(self._op))
