"""What a workload is: rows to measure, and targets to hold their figures against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Figures = dict[str, float]
"""What one measurement found, by column heading. A heading carries its unit."""

Medians = dict[str, Figures]
"""The median figures of each row that was measured, by the row's name."""

CELLS_VARIABLE = "BENCHMARK_CELLS"
FEEDLINE = "feedline"
PACKAGES = {
    FEEDLINE: "feedline",
    "dataloader": "torch",
    "grain": "grain",
    "ray": "ray",
    "tf.data": "tensorflow",
    "datasets": "datasets",
    "webdataset": "webdataset",
    "python": "csv",
}


@dataclass(frozen=True)
class Row:
    """One system doing the work. A row with a `variant` is context, and never counts as a peer."""

    system: str
    measure: Callable[[], Figures]
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.system} {self.variant}".strip()


@dataclass(frozen=True)
class Target:
    """A number derived from the medians, with its bound. One without a bound is only reported."""

    name: str
    derive: Callable[[Medians], float]
    at_least: float | None = None
    at_most: float | None = None

    def value(self, medians: Medians) -> float | None:
        """None when a row that it needs was not measured."""
        try:
            return self.derive(medians)
        except KeyError:
            return None

    def met(self, value: float | None) -> bool | None:
        if value is None:
            return None
        if self.at_least is not None:
            return value >= self.at_least
        if self.at_most is not None:
            return value <= self.at_most
        return None


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    rows: Sequence[Row]
    targets: Sequence[Target]
    lines: Callable[[Medians], Medians] = dict
    """What the table shows, if not a line for each row."""
    timeout_seconds: float = 180


def ratio(figure: str, row: str, other: str) -> Callable[[Medians], float]:
    return lambda medians: medians[row][figure] / medians[other][figure]


def best_peer(medians: Medians, rate: str) -> str:
    peers = medians.keys() & PACKAGES.keys() - {FEEDLINE}
    if not peers:
        raise KeyError("no peer was measured")
    return max(peers, key=lambda peer: medians[peer][rate])


def beats_best_peer(rate: str, factor: float) -> Target:
    def derive(medians: Medians) -> float:
        return medians[FEEDLINE][rate] / medians[best_peer(medians, rate)][rate]

    return Target("feedline / best peer", derive, at_least=factor)
