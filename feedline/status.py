"""Asking a dispatcher for its status."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from feedline.client.dispatcher import call_once
from feedline.pipeline.errors import ServiceError
from feedline.protos.dispatcher_pb2 import Empty

_POLL_SECONDS = 0.02
_FOLLOW_SECONDS = 1.0


def fetch(address: str, timeout: float) -> dict[str, Any]:
    reply = call_once(address, lambda stub: stub.Status(Empty()), timeout)
    return json.loads(reply.json)  # type: ignore[no-any-return]


def wait_for_workers(
    address: str, count: int, timeout: float, check: Callable[[int], None]
) -> dict[str, Any]:
    """Polls until `count` workers have joined. `check` is told how many have, and may raise."""
    pause = _POLL_SECONDS
    while len((status := fetch(address, timeout))["workers"]) < count:
        check(len(status["workers"]))
        time.sleep(pause := min(pause * 1.05, 0.5))
    return status


def follow(address: str, timeout: float) -> Iterator[dict[str, Any] | ServiceError]:
    """The status each second, or why there is none: the dispatcher may come back."""
    while True:
        try:
            yield fetch(address, timeout)
        except ServiceError as error:
            yield error
        time.sleep(_FOLLOW_SECONDS)


def printable(text: str) -> str:
    """Names come from users, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
