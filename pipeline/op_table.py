"""The time of each op as users see it."""

from collections.abc import Sequence
from typing import Any


def op_table(
    names: Sequence[str],
    inputs: Sequence[Sequence[int]],
    elements: Sequence[int],
    seconds: Sequence[float],
    recent: Sequence[float],
) -> list[dict[str, Any]]:
    """The input of a `prefetch` runs beside it, which can leave it less than 0."""
    total = sum(max(0.0, each) for each in recent) or 1.0
    return [
        {
            "name": row[0],
            "inputs": list(row[1]),
            "elements": row[2],
            "seconds": max(0.0, row[3]),
            "share": max(0.0, row[4]) / total,
        }
        for row in zip(names, inputs, elements, seconds, recent)
    ]


def slowest(table: list[dict[str, Any]]) -> str | None:
    row = max(table, key=lambda row: row["share"], default=None)
    return row["name"] if row and row["share"] else None
