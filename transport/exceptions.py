"""Sending a user's exception to another process, whatever its class does on being pickled."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any

from feedline.pipeline.chunk import Failure


class WorkerTraceback(Exception):
    """The cause of an exception that was raised on a worker: its traceback there."""


class StandInError(RuntimeError):
    """Takes the place of an exception whose class cannot be had in this process."""


def reduce_failure(failure: Failure, dumps: Callable[[Any], bytes]) -> Any:
    error = failure.error
    attempts = []
    attributes = {name: value for name, value in vars(error).items() if _picklable(value, dumps)}
    arguments = tuple(value if _picklable(value, dumps) else repr(value) for value in error.args)
    for form in (error, (type(error), arguments, attributes)):
        with contextlib.suppress(Exception):
            attempts.append(dumps(form))
    text = "".join(traceback.format_exception(error))
    summary = traceback.format_exception_only(error)[0].strip()
    notes = getattr(error, "__notes__", [])
    return _failure, (attempts, _message(error), text, summary, notes, failure.fatal)


def _message(error: BaseException) -> str | None:
    with contextlib.suppress(Exception):
        return str(error)
    return None


def _picklable(value: Any, dumps: Callable[[Any], bytes]) -> bool:
    with contextlib.suppress(Exception):
        return bool(dumps(value))
    return False


def _failure(
    attempts: list[bytes], message: str, text: str, summary: str, notes: list[str], fatal: bool
) -> Failure:
    error: BaseException = StandInError(summary)
    for attempt in attempts:
        with contextlib.suppress(Exception):
            error = _loaded(pickle.loads(attempt))
            # A constructor that formats its arguments has now formatted them twice.
            if _message(error) == message:
                break
    error.__notes__ = list(notes)
    error.__cause__ = WorkerTraceback(f"on a worker:\n\n{text}")
    return Failure(error, fatal)


def _loaded(form: Any) -> BaseException:
    if isinstance(form, BaseException):
        return form
    kind, arguments, attributes = form
    error: BaseException = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error
