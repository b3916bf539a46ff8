"""What a dispatcher's HTTP port serves: the status as a page, as JSON and as metrics."""

import asyncio
import functools
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from feedline.dispatcher import metrics
from feedline.dispatcher.overview import overview_of
from feedline.transport.http_server import LOOP_SECONDS, Response, Route, on_loop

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
"""A reply is reused for this many times as long as it took to make."""


def routes(status: Callable[[], Status]) -> dict[str, Route]:
    """`status` is called on the running event loop, and its result is rendered off it."""
    loop = asyncio.get_running_loop()
    return {
        **{path: functools.partial(_file, *file) for path, file in _FILES.items()},
        "/status.json": _View(loop, status, _json, "application/json"),
        "/overview.json": _View(loop, status, lambda s: _json(overview_of(s)), "application/json"),
        "/metrics": _View(loop, status, metrics.render, metrics.CONTENT_TYPE),
    }


def _file(name: str, content_type: str) -> Response:
    return Response((Path(__file__).parent / "page" / name).read_bytes(), content_type)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class _View:
    """However many clients poll it, and however often, it takes a small share of the time."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        status: Callable[[], Status],
        render: Callable[[Status], bytes],
        content_type: str,
    ) -> None:
        self._loop = loop
        self._status = status
        self._render = render
        self._content_type = content_type
        self._lock = threading.Lock()
        self._body = b""
        self._fresh_until = 0.0

    def __call__(self) -> Response:
        if not self._lock.acquire(timeout=LOOP_SECONDS):
            raise TimeoutError
        try:
            if time.monotonic() >= self._fresh_until:
                began = time.thread_time()
                status, cost = on_loop(self._loop, self._timed_status)
                self._body = self._render(status)
                cost += time.thread_time() - began
                self._fresh_until = time.monotonic() + max(_FRESH_SECONDS, _REST * cost)
            return Response(self._body, self._content_type)
        finally:
            self._lock.release()

    def _timed_status(self) -> tuple[Status, float]:
        began = time.thread_time()
        return self._status(), time.thread_time() - began
