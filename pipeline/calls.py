"""The one place that calls user code."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from feedline.pipeline import global_random, keys
from feedline.pipeline.chunk import Chunk, Failure, Positions, as_array, failures_in
from feedline.pipeline.context import Context
from feedline.pipeline.errors import CrashError
from feedline.pipeline.op import Op


class Redo(BaseException):
    """A function drew from a global generator unseeded. Discard the nodes and read again.

    Only computing the inputs again is safe, because the function may have changed them.
    """


@dataclass
class Pulled:
    """An iterator over what user code yields, with its own state of the global generators."""

    iterator: Iterator[Any] | None
    count: int = 0
    generators: Any = None


class Caller:
    """Turns exceptions into failures. On workers, also seeds generators and tracks crashes."""

    def __init__(self, op: Op, context: Context, fn: Any = None) -> None:
        self._op = op
        self._context = context
        self._runtime = context.run.runtime
        self._fn = op.function if fn is None else fn

    @functools.cached_property
    def _identity(self) -> Hashable:
        # A function made anew for each inner dataset keeps its code.
        code: Any = getattr(self._fn, "__code__", None) or type(self._fn)
        return cast(Hashable, code)

    @functools.cached_property
    def _key(self) -> int:
        return keys.derive(self._context.key(self._op), "calls")

    def fail(self, error: BaseException, origin: Sequence[int]) -> Failure:
        if isinstance(error, StopIteration):  # Raised from `next()`, it would end the user's loop.
            cause, error = error, RuntimeError("A function raised StopIteration.")
            error.__cause__ = cause
        note = f"Raised in {self._op.label}, on {self._context.record(origin)}."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        # A package that one worker lacks is no bad record, and must not thin out the data.
        return Failure(error, self._runtime.managed and isinstance(error, ModuleNotFoundError))

    def each(
        self,
        fn: Callable[[Any], Any],
        chunk: Chunk,
        positions: Positions,
        before: Callable[[int], None] | None = None,
    ) -> list[Any]:
        """`fn` of each element. A failure is passed on as it is. `before` is told each position."""
        watched = self._watch()
        results: list[Any] = []
        elements: Iterable[Any] = chunk.elements
        if before or self._singly() or failures_in(chunk.items):
            elements = zip(elements, as_array(positions).tolist())
            fn = functools.partial(self._call_singly, fn, before)
        remaining = iter(elements)
        while len(results) < len(chunk):
            try:
                # Not `map`, which would take a StopIteration from `fn` for the end.
                for element in remaining:
                    results.append(fn(element))
            except Exception as error:
                results.append(self.fail(error, chunk.origins[len(results)]))
        self._end_watch(watched)
        return results

    def pull(self, source: Pulled, count: int, origin: Callable[[int], Sequence[int]]) -> list[Any]:
        """Up to `count` more elements. An iterator ends with its first failure."""
        if source.iterator is None:
            return []
        watched = self._watch()
        seeded = self._seeded()
        if seeded and source.generators is None:
            global_random.seed(self._key)
        elif seeded:
            global_random.set_state(source.generators)
        results: list[Any] = []
        try:
            if self._runtime.announce or self._runtime.crashing:
                for position in range(source.count, source.count + count):
                    self._announced(results.extend, islice(source.iterator, 1), position)
            else:
                results.extend(islice(source.iterator, count))
        except Exception as error:
            results.append(self.fail(error, origin(source.count + len(results))))
            source.iterator = None
        if len(results) < count:
            source.iterator = None
        source.count += len(results)
        if seeded:
            source.generators = global_random.get_state()
        self._end_watch(watched)
        return results

    def _seeded(self) -> bool:
        return self._runtime.managed and self._identity in self._runtime.drawing

    def _singly(self) -> bool:
        return bool(self._seeded() or self._runtime.announce or self._runtime.crashing)

    def _watch(self) -> Any:
        return global_random.watch() if self._runtime.managed and not self._seeded() else None

    def _end_watch(self, watched: Any) -> None:
        if watched is not None and not watched.in_step():
            self._runtime.drawing.add(self._identity)
            raise Redo

    def _call_singly(
        self, fn: Callable[[Any], Any], before: Callable[[int], None] | None, call: tuple[Any, int]
    ) -> Any:
        element, position = call
        if type(element) is Failure:
            return element
        if before:
            before(position)
        if self._seeded():
            global_random.seed(keys.derive(self._key, position))
        if self._runtime.announce or self._runtime.crashing:
            return self._announced(fn, element, position)
        return fn(element)

    def _announced(self, fn: Callable[[Any], Any], argument: Any, position: int) -> Any:
        call = keys.derive(self._key, position)
        if call in self._runtime.crashing:
            raise CrashError(
                "This record crashed its executor, or used up its memory, three times. "
                "ignore_errors() would drop it."
            )
        announce = self._runtime.announce or (lambda _: None)
        announce(call)
        try:
            result = fn(argument)
        except Exception:  # After a SystemExit the call stays announced: it ends the process.
            announce(None)
            raise
        announce(None)
        return result
