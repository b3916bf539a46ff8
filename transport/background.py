"""The one event loop, on a thread of its own, that carries a process's gRPC traffic."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from feedline.pipeline.errors import ServiceError

T = TypeVar("T")

THREAD_NAME = "feedline-io"

_lock = threading.Lock()
_started: tuple[int, asyncio.AbstractEventLoop] | None = None


def loop() -> asyncio.AbstractEventLoop:
    global _started
    if _started is None:
        with _lock:
            if _started is None:
                new = asyncio.new_event_loop()
                threading.Thread(target=new.run_forever, name=THREAD_NAME, daemon=True).start()
                _started = (os.getpid(), new)
    if _started[0] != os.getpid():
        raise ServiceError(
            "This process was forked from one that had started to read a loader, and gRPC does "
            'not survive a fork. Use the "spawn" start method, or fork first. A loader needs no '
            "DataLoader round it."
        )
    return _started[1]


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, whose pool would hold up the interpreter's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="feedline-socket", daemon=True).start()
    return await asyncio.wrap_future(future)


def spawn(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that runs until it is cancelled.

    A cancelled task would keep its traceback, and so its gRPC calls and their sockets, in a cycle
    until the collector runs. This one ends as if it had returned.
    """

    async def run() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await coroutine

    task = asyncio.create_task(run())
    task.add_done_callback(lambda _: coroutine.close())  # It may be cancelled before it starts.
    return task


async def end(tasks: Collection[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


async def set_within(event: asyncio.Event, seconds: float) -> None:
    """Waits for the event, and no longer than that."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    try:
        return asyncio.run_coroutine_threadsafe(coroutine, loop())
    except ServiceError:
        coroutine.close()
        raise
