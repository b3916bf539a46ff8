"""`prefetch`: a thread that reads ahead of a consumer in the same process."""

import threading
import weakref
from collections import deque
from dataclasses import dataclass

from feedline.pipeline.chunk import Chunk, Positions, end_of, scale, split_at
from feedline.pipeline.context import Context
from feedline.pipeline.op import Json, Node, Unary
from feedline.pipeline.pacing import MAX_CHUNK, Pacer


@dataclass(frozen=True, eq=False)
class Prefetch(Unary):
    name = "prefetch"
    settings = None
    one_to_one = True

    n: int

    def open(self, context: Context) -> Node:
        source = context.open(self.input)
        # On a worker, the client's outstanding requests already do this.
        return source if context.run.runtime.managed else _Prefetching(self, source)


@dataclass
class _Fetched:
    start: int
    state: Json
    chunk: Chunk


class _Reader:
    """The thread's side. It does not refer to the node, which stops it when it is collected."""

    def __init__(self, source: Node, start: int, ahead: int) -> None:
        self.changed = threading.Condition()
        self.ready: deque[_Fetched] = deque()
        self.start = self.end = self.wanted = start
        self.state = source.save()
        self.ended = self.stopped = False
        self.error: BaseException | None = None
        self._ahead = ahead
        self._thread = threading.Thread(
            target=self._run, args=(source,), name="feedline-prefetch", daemon=True
        )
        self._thread.start()

    def _run(self, source: Node) -> None:
        pacer = Pacer()
        try:
            while not self.ended:
                with self.changed:
                    self.changed.wait_for(lambda: self.stopped or self._has_room(pacer.size))
                if self.stopped:
                    return
                count = max(1, min(pacer.size, source.at_hand()))
                state = source.save()
                pacer.begin()
                chunk = source.get(range(self.end, self.end + count))
                pacer.end(count, chunk.items)
                after = source.save()
                with self.changed:
                    if len(chunk):
                        self.ready.append(_Fetched(self.end, state, chunk))
                    self.end += len(chunk)
                    self.state, self.ended = after, len(chunk) < count
                    self.changed.notify_all()
        except BaseException as error:
            with self.changed:
                self.error = error
                self.changed.notify_all()

    def _has_room(self, chunk: int) -> bool:
        # Quick, small elements move a chunk at a time, however few were asked for.
        return self.end < max(self.start + max(self._ahead, chunk), self.wanted)

    def reach(self, cap: int) -> int:
        """Waits until `cap` elements are there or the input has ended."""
        with self.changed:
            self.wanted = cap
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.end >= cap or self.ended or self.error)
            if self.end < cap and self.error:
                raise self.error
            return min(self.end, cap)

    def release(self, position: int) -> None:
        with self.changed:
            self.start = max(self.start, min(position, self.end))
            while self.ready and self.ready[0].start + len(self.ready[0].chunk) <= position:
                self.ready.popleft()
            self.changed.notify_all()

    def stop(self, wait: bool = False) -> None:
        with self.changed:
            self.stopped = True
            self.changed.notify_all()
        if wait:
            self._thread.join()


class _Prefetching(Node):
    """Starts to read ahead after a `get`, and on an indexed input only while gets follow on."""

    def __init__(self, op: Prefetch, source: Node) -> None:
        self._op = op
        self._source = source
        self._reader: _Reader | None = None
        self._next = 0

    def _stop(self) -> None:
        if self._reader is not None:
            self._reader.stop(wait=True)
            self._finalizer.detach()
            self._reader = None

    def get(self, positions: Positions) -> Chunk:
        if not len(positions):
            return Chunk.of([])
        follows = (
            not self._op.indexed or end_of(positions) - len(positions) == self._next <= positions[0]
        )
        self._next = end_of(positions)
        if not follows:
            self._stop()
        if self._reader is not None:
            return self._take(self._reader, positions)
        chunk = self._source.get(positions)
        if follows and len(chunk) == len(positions):
            self._reader = _Reader(self._source, self._next, self._op.n)
            self._finalizer = weakref.finalize(self, self._reader.stop)
        return chunk

    def _take(self, reader: _Reader, positions: Positions) -> Chunk:
        parts = []
        while len(positions):
            self.pass_over(int(positions[0]))
            if reader.reach(int(positions[0]) + 1) <= positions[0]:
                break
            first = reader.ready[0]
            here, positions = split_at(positions, first.start + len(first.chunk))
            parts.append(first.chunk.take(scale(here, 1, -first.start)))
            reader.release(end_of(here))
        return Chunk.join(parts)

    def size(self, cap: int) -> int:
        if self._op.indexed and self._op.length is not None:
            return min(self._op.length, cap)
        if self._op.indexed and cap > self._next + MAX_CHUNK:
            self._stop()
        return self._source.size(cap) if self._reader is None else self._reader.reach(cap)

    def pass_over(self, position: int) -> None:
        reader = self._reader
        if reader is None:
            self._source.pass_over(position)
        elif not self._op.indexed:
            while reader.start < position and reader.reach(reader.start + 1) > reader.start:
                reader.release(position)

    def at_hand(self) -> int:
        reader = self._reader
        if reader is None:
            return self._source.at_hand()
        reader.reach(reader.start + 1)
        with reader.changed:
            first = reader.ready[0] if reader.ready else None
            return 0 if first is None else first.start + len(first.chunk) - reader.start

    def save(self) -> Json:
        reader = self._reader
        if reader is None:
            return self._source.save()
        with reader.changed:
            return reader.ready[0].state if reader.ready else reader.state

    def load(self, state: Json) -> None:
        self._stop()
        self._source.load(state)
