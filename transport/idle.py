"""Waiting until a dispatcher or worker has had nothing to do for a while."""

import asyncio
import math
import time
from collections.abc import Callable

_POLL_SECONDS = 1.0


async def until_idle(seconds: float | None, busy_at: Callable[[], float]) -> None:
    """`busy_at` gives the `time.monotonic()` of the latest work. With no `seconds`, never ends."""
    latest = time.monotonic()
    while True:
        busy, now = busy_at(), time.monotonic()
        latest = max(latest, min(busy, now))
        if (left := latest + (seconds or math.inf) - now) <= 0:
            return
        await asyncio.sleep(min(left, _POLL_SECONDS))
