"""`per_process`: objects that are built where they are used, instead of being sent there."""

import contextlib
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from feedline.pipeline import checks, global_random

T = TypeVar("T")

scope: str | None = None
"""Set by an executor to the version of the user's code that is running."""

_received: "weakref.WeakValueDictionary[tuple[Any, ...], PerProcess[Any]]"
_received = weakref.WeakValueDictionary()


class PerProcess(Generic[T]):
    def __init__(self, factory: Callable[[], T], token: str) -> None:
        self.factory = factory
        self._token = token
        self._lock = threading.RLock()
        self._built: dict[int, T] = {}  # By process id, since a forked child must build its own.

    def __call__(self) -> T:
        pid = os.getpid()
        if pid not in self._built:
            with self._lock, contextlib.ExitStack() as stack:
                if scope is not None:
                    # Every executor builds the same thing, and no element's draws depend on it.
                    stack.enter_context(global_random.preserved())
                    global_random.seed(0)
                if pid not in self._built:
                    self._built[pid] = self.factory()
        return self._built[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.factory, self._token)


def _receive(factory: Callable[[], T], token: str) -> PerProcess[T]:
    return _received.setdefault((scope, token), PerProcess(factory, token))


def per_process(factory: Callable[[], T]) -> PerProcess[T]:
    """A callable that builds a tokenizer, model or connection once in each process that calls it.

    >>> table = per_process(lambda: {"a": 1})
    >>> table() is table()
    True
    """
    return PerProcess(checks.function("per_process's factory", factory), uuid.uuid4().hex)
