"""What a dispatcher's HTTP port serves: the status as a page, as JSON and as metrics."""

import asyncio
import functools
import json
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from feedline.dispatcher import metrics
from feedline.dispatcher.overview import overview_of
from feedline.transport.http_server import LOOP_SECONDS, Response, Route, on_loop

T = TypeVar("T")
Status = dict[str, Any]

_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/page.css": ("page.css", "text/css; charset=utf-8"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript; charset=utf-8")
        for name in ("page", "chart", "pipeline", "table", "text")
    },
}
_FRESH_SECONDS = 0.5
_REST = 20
"""A snapshot is reused for this many times as long as it took to make and render."""


def routes(status: Callable[[], Status]) -> dict[str, Route]:
    """`status` is called on the running event loop, and its result is rendered off it."""
    snapshot = _Snapshot(status)
    return {
        **{path: functools.partial(_file, *file) for path, file in _FILES.items()},
        "/status.json": lambda: Response(snapshot.rendered(_json), "application/json"),
        "/overview.json": lambda: Response(snapshot.rendered(_overview), "application/json"),
        "/metrics": lambda: Response(snapshot.rendered(metrics.render), metrics.CONTENT_TYPE),
    }


def _file(name: str, content_type: str) -> Response:
    return Response((Path(__file__).parent / "page" / name).read_bytes(), content_type)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _overview(status: Status) -> bytes:
    return _json(overview_of(status))


class _Snapshot:
    """However many clients poll it, and however often, it takes a small share of the time."""

    def __init__(self, read: Callable[[], Status]) -> None:
        self._loop = asyncio.get_running_loop()
        self._read = read
        self._lock = threading.Lock()
        self._status: Status = {}
        self._bodies: dict[Callable[[Status], bytes], bytes] = {}
        self._taken_at = -math.inf
        self._cost = 0.0

    def rendered(self, render: Callable[[Status], bytes]) -> bytes:
        if not self._lock.acquire(timeout=LOOP_SECONDS):
            raise TimeoutError
        try:
            if time.monotonic() - self._taken_at > max(_FRESH_SECONDS, _REST * self._cost):
                self._status, self._cost = on_loop(self._loop, lambda: _timed(self._read))
                self._bodies, self._taken_at = {}, time.monotonic()
            if render not in self._bodies:
                self._bodies[render], cost = _timed(lambda: render(self._status))
                self._cost += cost
            return self._bodies[render]
        finally:
            self._lock.release()


def _timed(function: Callable[[], T]) -> tuple[T, float]:
    began = time.thread_time()
    return function(), time.thread_time() - began
