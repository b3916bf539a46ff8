"""How large a read is, and how far ahead a consumer reads. Neither changes the output."""

import math

import psutil

from feedline.client.options import Options
from feedline.protos.executor_pb2 import Reply

READ_SECONDS = 0.025
_SECONDS_PER_EXECUTOR = 0.005
_LONGEST_READ_SECONDS = 0.5
"""A read costs the trainer most of a millisecond, so the more executors, the longer each read."""
_READ_BYTES = 20 << 20
_MOST_EASE = 2
"""Small reads stay in the processor's cache. A trainer that does not wait gets reads up to this
many times as large, which interrupt it less often."""
_REPLY_BYTES = 64 << 20
_MAX_COUNT = 32768
_MAX_SEGMENT = 4 * _MAX_COUNT
_SEGMENT_SECONDS = 0.25
_GROWTH = 8
_MIN_DEPTH, _MAX_DEPTH = 4, 32
_SEGMENTS_AHEAD = 3
_BUDGET = 256 << 20
_BUDGET_PER_EXECUTOR = 64 << 20
_AHEAD_SHARE = 0.7
"""The rest is for what is being handed out, and for memory on its way back to an executor."""
_OVERHEAD_BYTES = 64


class Flow:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._memory = psutil.virtual_memory().total
        self._depth = _MIN_DEPTH
        """Reads to have outstanding for each executor."""
        self._largest = 0
        self._ease = 1.0
        self.cost = 0.0
        self.element_bytes = 0.0

    def observe(self, reply: Reply) -> None:
        if reply.cost:
            self.cost = 0.75 * self.cost + 0.25 * reply.cost if self._largest > 1 else reply.cost
        if reply.count:
            # Growth is believed at once, since the budget depends on it.
            size = reply.nbytes / reply.count + _OVERHEAD_BYTES
            self.element_bytes = max(size, 0.8 * self.element_bytes + 0.2 * size)
            self._largest = max(self._largest, reply.count)

    def handed(self, *, waited: bool) -> None:
        self._ease = min(max(self._ease * (0.7 if waited else 1.1), 1), _MOST_EASE)

    def starved(self) -> None:
        """The consumer waited for one slow read while the other executors ran out of work."""
        self._depth = min(self._depth + 1, _MAX_DEPTH)

    def budget(self, executors: int) -> int:
        automatic = min(max(_BUDGET, executors * _BUDGET_PER_EXECUTOR), self._memory // 8)
        return self._options.max_buffer_bytes or automatic

    def max_reply_bytes(self, executors: int) -> int:
        return min(_REPLY_BYTES, self.budget(executors) // 2)

    def pooled_bytes(self, executors: int) -> int:
        """Or else every executor's shared memory would in time grow to the whole budget."""
        return int(max(self.budget(executors) / executors, 3 * self.element_bytes))

    def sizes(
        self, executors: int, tasks: int | None, ranks: int, block: int, steps: int | None
    ) -> tuple[int, int]:
        """In steps: the length of a segment, and how far to read ahead.

        A segment is spread over `tasks`, each of which also computes for all of `ranks`. With no
        tasks it is a single read that any executor can answer. An epoch has `steps`, if known.
        """
        if not self._largest:
            return 1, min(2, self._options.max_outstanding_requests or 2)
        width = (tasks or 1) / ranks
        reads = self._depth * executors if tasks is None else _SEGMENTS_AHEAD * width
        room = _AHEAD_SHARE * self.budget(executors) / self.element_bytes
        # What this rank's reads make a lane compute for the others must fit in its window.
        room = max(room / ranks, min(room, 2))
        # A segment is handed out whole, so the time that it takes is the trainer's longest wait.
        longest = _SEGMENT_SECONDS * executors / (tasks or 1)
        seconds = min(self._read_seconds(executors, steps), longest)
        count = min(
            seconds / max(self.cost, 1e-9),
            self._ease * _READ_BYTES / self.element_bytes,
            room / max(reads / self._ease if tasks is None else reads, 1),
            _GROWTH * self._largest,
            _MAX_COUNT,
            _MAX_SEGMENT / width,
        )
        count = max(1, int(count))
        segment = math.ceil(count * width)
        if count == 1:  # Only as many lanes as can answer at once.
            segment = max(1, min(segment, int(executors * seconds / max(self.cost, 1e-9))))
        segment = min(segment, max(1, int(room / _SEGMENTS_AHEAD)))
        ahead = min(max(reads * max(count, block), _MIN_DEPTH, _SEGMENTS_AHEAD * segment), room)
        if limit := self._options.max_outstanding_requests:
            ahead = min(ahead, limit * count)
        ahead = max(1, int(ahead))
        return min(segment, ahead), ahead

    def _read_seconds(self, executors: int, steps: int | None) -> float:
        seconds = min(_SECONDS_PER_EXECUTOR * executors, _LONGEST_READ_SECONDS)
        if steps is not None:  # A short epoch must still reach every executor.
            seconds = min(seconds, steps * self.cost / (2 * executors))
        return max(seconds, READ_SECONDS)
