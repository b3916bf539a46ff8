"""Consumers' usage as users see it, in `stats()` and in the status."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from feedline.pipeline.op_table import op_table, slowest
from feedline.protos.usage_pb2 import Outlook, Usage

_TOTALS = ("elements", "bytes", "wait_seconds", "cache_hits", "dropped")
_RATES = ("elements_per_second", "bytes_per_second")


def combined(usages: Sequence[Usage], *, rates: bool = True) -> Usage:
    """The sum, with the worst of the waits."""
    summed = _TOTALS + _RATES * rates
    total = Usage()
    for name in summed:
        setattr(total, name, sum(getattr(usage, name) for usage in usages))
    works = [usage.work for usage in usages if usage.work.seconds]
    if works:
        total.work.outline.CopyFrom(works[0].outline)
        total.work.elements.extend(_sums(work.elements for work in works))
        total.work.seconds.extend(_sums(work.seconds for work in works))
    if rates:
        total.wait_share = max((usage.wait_share for usage in usages), default=0)
        total.loads.extend(_sums(usage.loads for usage in usages))
    return total


def _sums(rows: Iterable[Iterable[Any]]) -> list[Any]:
    return list(map(sum, zip_longest(*rows, fillvalue=0)))


def figures(usage: Usage) -> dict[str, Any]:
    return {name: getattr(usage, name) for name in (*_TOTALS, *_RATES, "wait_share")}


def diagnosis(usage: Usage, outlook: Outlook) -> dict[str, Any]:
    work, rows = usage.work, usage.work.outline.rows
    ops = op_table(
        [row.name for row in rows],
        [row.inputs for row in rows],
        work.elements,
        work.seconds,
        usage.loads if any(usage.loads) else work.seconds,
    )
    return {
        "wanted_executors": outlook.wanted_executors or None,
        "limit": outlook.limit or None,
        "advice": outlook.advice,
        "slowest_op": slowest(ops),
        "ops": ops,
    }
