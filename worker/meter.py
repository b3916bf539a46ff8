"""How long an executor takes for one element of a job."""

import math
from collections import deque

_RECENT_READS = 8
_HORIZON_SECONDS = 4.0
_SETTLED_SECONDS = 0.5


class Meter:
    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_READS)
        self._reads = 0
        self._seconds = self._count = 0.0

    def add(self, seconds: float, count: int) -> None:
        if not count:
            return
        self._reads += 1
        if self._reads == 2:  # The first read paid for imports and for `per_process`.
            self._recent.clear()
        if self._reads > 1:
            kept = math.exp(-seconds / _HORIZON_SECONDS)
            self._seconds, self._count = self._seconds * kept + seconds, self._count * kept + count
        self._recent.append((seconds, count))

    @property
    def recent(self) -> float:
        return sum(read[0] for read in self._recent) / max(1, sum(read[1] for read in self._recent))

    @property
    def steady(self) -> float:
        return self._seconds / self._count if self._seconds >= _SETTLED_SECONDS else 0.0
