"""Which executor runs each task of a job."""

import heapq
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

_WORTH_MOVING = 0.9
"""A move costs a replay, so tasks move only if that cuts the slowest executor's time to this."""

_ALIKE = 1.3
"""Costs within this factor of the median count as the same: the difference is mostly noise."""


def place(
    tasks: Sequence[str], executors: Sequence[str], costs: Mapping[str, float], loads: Counter[str]
) -> list[str]:
    """A new executor for each task, with as few moves as will do.

    `costs` are seconds per element where known, and `loads` count the tasks of other jobs.
    """
    if not executors:
        return [""] * len(tasks)
    known = [costs[name] for name in executors if costs.get(name, 0) > 0]
    usual = statistics.median_low(known) if known else 1.0
    cost = {name: costs.get(name) or usual for name in executors}
    cost = {name: usual if 1 / _ALIKE < c / usual < _ALIKE else c for name, c in cost.items()}
    have = Counter(name for name in tasks if name in cost)

    def spread(counts: Counter[str]) -> Counter[str]:
        """Gives each task that is not in `counts` to whoever would be done with it first."""

        def rank(name: str) -> tuple[float, bool, int, str]:
            return (counts[name] + 1) * cost[name], counts[name] >= have[name], loads[name], name

        heap = sorted(map(rank, executors))
        for _ in range(len(tasks) - counts.total()):
            name = heap[0][-1]
            counts[name] += 1
            heapq.heapreplace(heap, rank(name))
        return counts

    def duration(counts: Counter[str]) -> float:
        return max((count * cost[name] for name, count in counts.items()), default=0)

    patched, best = spread(have.copy()), spread(Counter())
    room = best if duration(best) <= _WORTH_MOVING * duration(patched) else patched
    return _assign(tasks, room)


def _assign(tasks: Sequence[str], quota: Counter[str]) -> list[str]:
    """Spaces each executor's tasks evenly, since neighbouring lanes are read at the same time."""
    had, placed = Counter(tasks), []
    seen, kept = Counter[str](), Counter[str]()
    for name in tasks:
        seen[name] += 1
        stays = kept[name] < quota[name] * seen[name] / had[name]
        kept[name] += stays
        placed.append(name if stays else "")
    owed = quota - kept
    turns = sorted(((i + 0.5) / n, name) for name, n in owed.items() for i in range(n))
    names = (name for _, name in turns)
    return [name or next(names) for name in placed]
