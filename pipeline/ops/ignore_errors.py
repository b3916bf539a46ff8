"""`ignore_errors`."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.pipeline.chunk import Chunk, Failure, failures_in, hole
from feedline.pipeline.context import Context, Leftover
from feedline.pipeline.errors import ServiceError
from feedline.pipeline.gathering import HandingOver
from feedline.pipeline.op import Json, Node
from feedline.pipeline.stream import Reading

_log = logging.getLogger("feedline")
_ALWAYS_LOGGED = 10
_MAX_TEXT = 1000


@dataclass(frozen=True, eq=False)
class IgnoreErrors(HandingOver):
    name = "ignore_errors"

    types: tuple[type[BaseException], ...]
    log_warning: bool
    fn: Callable[[BaseException], Any] | None
    max_consecutive: int | None
    holes: bool = False
    """Set by the planner: leave a hole, so that coordinated steps stay aligned."""

    def open(self, context: Context) -> Node:
        return _Ignoring(self, context)


class _Ignoring(Reading):
    def __init__(self, op: IgnoreErrors, context: Context) -> None:
        super().__init__(context, context.open(op.input))
        self._op = op
        self._context = context
        self._dropped = 0
        self._run = 0  # Failures in a row, up to the last one dropped,
        self._run_end = 0  # and the position after that one.
        self._example = ""
        self._done = False

    def read(self, count: int) -> Chunk | None:
        positions, chunk = self.next_input(count)
        if not positions:
            done, self._done = self._done, True
            return None if done else self._verdict()
        failed = failures_in(chunk.items)
        if not failed:
            return chunk
        elements, kept = chunk.elements.copy(), np.ones(len(chunk), bool)
        for index in failed:
            outcome = self._judge(elements[index], positions[index])
            elements[index] = outcome or (hole() if self._op.holes else None)
            kept[index] = outcome is not None or self._op.holes
        return Chunk(elements, chunk.origins).take(np.flatnonzero(kept))

    def _judge(self, failure: Failure, position: int) -> Failure | None:
        """None to drop the failure, or what stands in its place."""
        error = failure.error
        if failure.fatal or isinstance(error, ServiceError):
            return failure
        if not isinstance(error, self._op.types or Exception):
            return failure
        self._run = self._run + 1 if position == self._run_end else 1
        self._run_end = position + 1
        if self._op.max_consecutive is not None and self._run > self._op.max_consecutive:
            error.add_note(
                f"ignore_errors gave up: more than {self._op.max_consecutive} elements in a row "
                "failed. If that is expected, raise max_consecutive."
            )
            self._run = 0
            return Failure(error, fatal=True)
        self._dropped += 1
        if self._dropped == 1:
            self._example = _text(error)
        return self._report(error)

    def _report(self, error: BaseException) -> Failure | None:
        if not self._runtime.replaying:
            self._runtime.dropped += 1
            total = self._runtime.dropped
            if self._op.log_warning and (total <= _ALWAYS_LOGGED or total.bit_count() == 1):
                _log.warning(
                    "ignore_errors dropped an element (%d so far): %s", total, _text(error)
                )
        try:
            # Also in a replay: whether it raises decides what the positions hold.
            if self._op.fn is not None:
                self._op.fn(error)
        except Exception as raised:
            raised.add_note("Raised in the on_error of ignore_errors.")
            return Failure(raised, fatal=True)
        return None

    def _verdict(self) -> Chunk | None:
        """A failure if the whole pass failed, which in lanes only the closing lane can know."""
        context, op = self._context, self._op
        counts: list[Json] = [[self._position, self._dropped, self._needed_example()]]
        if context.closing:
            counts += [leftover.state for leftover in op.received(context)]
        elif op.handover is not None:
            op.hand_over(context, Leftover(counts[0]))
            return None
        elif context.lanes > 1 or context.outer is not None:
            return None
        dropped = sum(count[1] for count in counts)
        if dropped == 0 or dropped < sum(count[0] for count in counts):
            return None
        example = next(count[2] for count in counts if count[2])
        message = f"ignore_errors dropped all {dropped} elements of the pass. One failed with:\n"
        return Chunk.of([Failure(RuntimeError(message + example), fatal=True)])

    def _needed_example(self) -> str:
        """An error's text may quote data, so a state keeps it only while a verdict may need it."""
        return self._example if self._dropped == self._position else ""

    def snapshot(self) -> Json:
        example = self._needed_example()
        return [super().snapshot(), self._dropped, self._run, self._run_end, example, self._done]

    def restore(self, snapshot: Json) -> None:
        super().restore(snapshot[0])
        self._dropped, self._run, self._run_end, self._example, self._done = snapshot[1:]


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:_MAX_TEXT]
