"""The base of nodes whose elements can only be found in order."""

import math
from abc import abstractmethod
from collections import deque

from feedline.pipeline.chunk import Chunk, Positions, end_of, scale, split_at
from feedline.pipeline.context import Context
from feedline.pipeline.errors import DivergenceError
from feedline.pipeline.op import Json, Node
from feedline.pipeline.pacing import MarkTimer

_PART = 4096


class Stream(Node):
    """Derives `get`, `size`, `save` and `load` from `read`, `snapshot` and `restore`.

    A saved state is a snapshot from some moments before. Loading replays from there, and the
    digest of the origins tells whether the replay came out the same.
    """

    def __init__(self, context: Context) -> None:
        self._runtime = context.run.runtime
        self._pacer = context.pacer()
        self._asked = self._given = 0
        self._start_over(0, 0)

    @abstractmethod
    def read(self, count: int) -> Chunk | None:
        """Does about `count` elements' worth of work and gives what came of it; None at the end."""

    @abstractmethod
    def snapshot(self) -> Json:
        """The state between two reads."""

    @abstractmethod
    def restore(self, snapshot: Json) -> None: ...

    def _start_over(self, position: int, digest: int) -> None:
        self._chunks: deque[Chunk] = deque()
        self._start = self._end = position
        self._digest = self._end_digest = digest
        self._digests: deque[Json] = deque()
        self._ended = False
        self._marks: deque[Json] = deque()
        self._timer = MarkTimer()
        self._loaded: Json = None

    def get(self, positions: Positions) -> Chunk:
        self._replay()
        parts = []
        while len(positions) and self._seek(int(positions[0]), end_of(positions)):
            chunk = self._chunks[0]
            here, positions = split_at(positions, self._start + len(chunk))
            whole = len(here) == len(chunk)
            parts.append(chunk if whole else chunk.take(scale(here, 1, -self._start)))
            self._drop(end_of(here))
        return Chunk.join(parts)

    def size(self, cap: int) -> int:
        self._replay()
        while self._end < cap and self._produce(cap):
            pass
        return min(self._end, cap)

    def pass_over(self, position: int) -> None:
        self._replay()
        self._drop(position)
        while self._end < position and self._produce(position):
            self._drop(position)

    def save(self) -> Json:
        if self._loaded is not None:
            return self._loaded
        if self._start == self._end:
            self._mark()
        self._forget_marks()
        return [*self._marks[0], self._start, self._digest]

    def load(self, state: Json) -> None:
        self._loaded = state

    def _replay(self) -> None:
        if self._loaded is None:
            return
        position, digest, snapshot, start, expected = self._loaded
        self._start_over(position, digest)
        replaying, self._runtime.replaying = self._runtime.replaying, True
        try:
            self.restore(snapshot)
            self.pass_over(start)
        finally:
            self._runtime.replaying = replaying
        if (self._start, self._digest) != (start, expected):
            raise DivergenceError

    def _seek(self, position: int, cap: int) -> bool:
        """Makes the first chunk the one that holds `position`, if the stream is that long."""
        assert position >= self._start, "A stream only moves forward."
        while self._end <= position:
            self._drop(position)
            if not self._produce(cap):
                return False
        while self._start + len(self._chunks[0]) <= position:
            self._drop(self._start + len(self._chunks[0]))
        return True

    def _produce(self, cap: int) -> bool:
        """Reads until something comes, aiming for `cap` elements in all."""
        wanted = self._input_for(cap - self._end)
        while not self._ended:
            self._runtime.check()
            self._mark()
            count = min(wanted, self._pacer.size)
            self._pacer.begin()
            chunk = self.read(count)
            if chunk is None:
                self._ended = True
                break
            self._pacer.end(count, chunk.items)
            self._asked, self._given = self._asked + count, self._given + len(chunk)
            if len(chunk):
                digests = chunk.digests(self._end, self._end_digest)
                # In parts, so that taking a few elements does not copy a long list each time.
                for i in range(0, len(chunk), _PART):
                    self._chunks.append(chunk[i : i + _PART] if len(chunk) > _PART else chunk)
                    self._digests.append(digests[i : i + _PART])
                self._end += len(chunk)
                self._end_digest = int(digests[-1])
                return True
            wanted = 2 * count
        return False

    def _input_for(self, count: int) -> int:
        """An op that groups or drops needs more input, and a margin saves it a second read."""
        if self._asked <= self._given:
            return count
        variance = count * (1 - self._given / self._asked)
        margin = max(0, math.ceil(2 * math.sqrt(variance)) - 2)
        return (count + margin) * self._asked // max(1, self._given)

    def _drop(self, position: int) -> None:
        """Forgets what was computed before `position`."""
        while self._chunks and self._start < position:
            chunk, digests = self._chunks.popleft(), self._digests.popleft()
            count = min(len(chunk), position - self._start)
            self._start += count
            self._digest = int(digests[count - 1])
            if count < len(chunk):
                self._chunks.appendleft(chunk[count:])
                self._digests.appendleft(digests[count:])

    def _mark(self) -> None:
        if self._timer.due():
            self._marks.append([self._end, self._end_digest, self._timer.run(self.snapshot)])
            self._forget_marks()

    def _forget_marks(self) -> None:
        while len(self._marks) > 1 and self._marks[1][0] <= self._start:
            self._marks.popleft()


class Reading(Stream):
    """A stream that reads its input from first to last and holds nothing between reads."""

    def __init__(self, context: Context, source: Node) -> None:
        super().__init__(context)
        self._source = source
        self._position = 0

    def next_input(self, count: int) -> tuple[range, Chunk]:
        start = self._position
        chunk = self._source.get(range(start, start + count))
        self._position += len(chunk)
        return range(start, self._position), chunk

    def snapshot(self) -> Json:
        return [self._position, self._source.save()]

    def restore(self, snapshot: Json) -> None:
        self._position = snapshot[0]
        self._source.load(snapshot[1])
