"""Waiting: every long wait says what it is for, and one for what is out of reach ends."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from feedline.pipeline.errors import ServiceError

T = TypeVar("T")

_log = logging.getLogger("feedline")
_TICK_SECONDS = 0.1
TROUBLE_SECONDS = 2.0
SLOW_SECONDS = 30.0
_REMINDER_SECONDS = 60.0


def wait(future: Future[T], reason: Callable[[], tuple[str, bool]], timeout: float) -> T:
    """`reason` says what is awaited, and whether that is out of reach and not merely slow."""
    began = reachable_at = looked_at = time.monotonic()
    logged_at: float | None = None
    while True:
        try:
            future.exception(_TICK_SECONDS)
            break
        except TimeoutError:
            now = time.monotonic()
        what, out_of_reach = reason()
        # Time in which this process did not run, in a debugger for one, is nobody's fault.
        reachable_at += max(0, now - looked_at - 10 * _TICK_SECONDS)
        reachable_at, looked_at = reachable_at if out_of_reach else now, now
        if now - reachable_at > timeout:
            raise ServiceError(
                f"Gave up after {timeout:g} s (the timeout option) of waiting for {what}"
            )
        notable = now - reachable_at > TROUBLE_SECONDS or now - began > SLOW_SECONDS
        if notable and (logged_at is None or now - logged_at > _REMINDER_SECONDS):
            logged_at = now
            _log.warning("Waiting %.0f s so far for %s", now - began, what)
    return future.result()
