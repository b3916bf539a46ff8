"""The executor's one compute thread. Consumers take turns, and each one's work stays in order."""

import asyncio
import queue
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

Line = deque[tuple[Callable[[], Any], asyncio.Future[Any]]]
"""The work of one consumer."""


class Unfinished(Exception):
    """Raised by work that has had its turn and wants another."""


class Compute:
    def __init__(self) -> None:
        self._turns: queue.SimpleQueue[Line] = queue.SimpleQueue()

    def submit(self, work: Callable[[], T], line: Line | None = None) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        line = deque() if line is None else line
        line.append((work, future))
        self._turns.put(line)
        return future

    def run(self) -> None:
        while True:
            self._turn(self._turns.get())

    def _turn(self, line: Line) -> None:
        work, future = line[0]
        result, error = None, None
        try:
            if not future.cancelled():
                result = work()
        except Unfinished:
            self._turns.put(line)
            return
        except Exception as raised:
            error = raised
        line.popleft()
        future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
