"""A small read-only HTTP server. It has threads of its own, so no client holds up an event loop."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar

from feedline.pipeline.errors import ServiceError
from feedline.transport import addresses

T = TypeVar("T")

MAX_CONNECTIONS = 64
MAX_REQUESTS_PER_SECOND = 200
"""Requests share the GIL with the event loop. More than these wait in the kernel's queue."""
LOOP_SECONDS = 3.0
"""An event loop that takes longer to get to a request counts as stuck."""
_CLIENT_SECONDS = 10
_PRIVATE_DOMAINS = (".internal", ".local", ".localhost", ".svc")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Response:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


Route = Callable[[], Response]
"""Runs on a thread of the server's. A `TimeoutError` says that the event loop is stuck."""

OK = Response(b"ok\n")


def unavailable(reason: str) -> Response:
    return Response(f"{reason}\n".encode(), status=HTTPStatus.SERVICE_UNAVAILABLE)


def on_loop(loop: asyncio.AbstractEventLoop, function: Callable[[], T]) -> T:
    """For a route: calls `function` on the event loop that owns what it reads."""

    async def call() -> T:
        return function()

    future = asyncio.run_coroutine_threadsafe(call(), loop)
    try:
        return future.result(LOOP_SECONDS)
    finally:
        future.cancel()


@contextlib.contextmanager
def serving(host: str, port: int, routes: Mapping[str, Route]) -> Iterator[str]:
    """Serves `routes`, and `/healthz` for the running event loop. Gives the server's URL."""
    loop = asyncio.get_running_loop()
    try:
        server = _Server(host, port, {"/healthz": lambda: on_loop(loop, lambda: OK), **routes})
    except OSError as error:
        flag = "port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "host"
        raise ServiceError(
            f"Cannot serve HTTP on port {port} of {host}: {error.strerror}. Choose another "
            f"--http-{flag}."
        ) from None
    with server:
        threading.Thread(
            target=server.serve_forever, args=[0.1], name="feedline-http", daemon=True
        ).start()
        try:
            yield f"http://{addresses.shown(host, server.server_address[1])}"
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, routes: Mapping[str, Route]) -> None:
        self.routes = routes
        self._host = host.lower()
        self._open: dict[Any, None] = {}
        self._lock = threading.Lock()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def answers_to(self, authority: str) -> bool:
        """A site can point its own name at this port (DNS rebinding), and then sends that name.

        That also reaches a container's port that is published on loopback, so it always counts.
        """
        name = authority.lower()
        name = name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name).version)
        private = ("." not in name and name != "") or name.endswith(_PRIVATE_DOMAINS)
        return private or name in (self._host, socket.gethostname().lower())

    def process_request(self, request: Any, client_address: Any) -> None:
        # The oldest connection gives way. Refusing the newest would let stalled ones fail a probe.
        with self._lock:
            if len(self._open) >= MAX_CONNECTIONS:
                del self._open[oldest := next(iter(self._open))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._open[request] = None
        super().process_request(request, client_address)
        time.sleep(1 / MAX_REQUESTS_PER_SECOND)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._open.pop(request, None)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _CLIENT_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # A client that hangs up is no error.
            super().handle()

    def do_GET(self) -> None:
        response = self._response()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def _response(self) -> Response:
        if not self.server.answers_to(self.headers.get("Host", "localhost")):
            return Response(
                b"This port does not answer to that name. Use its address, or --http-host NAME.\n",
                status=HTTPStatus.FORBIDDEN,
            )
        route = self.server.routes.get(self.path.partition("?")[0])
        if route is None:
            return Response(b"There is no such page.\n", status=HTTPStatus.NOT_FOUND)
        try:
            return route()
        except TimeoutError:
            return unavailable(f"The event loop has not answered for {LOOP_SECONDS:g} s.")

    def version_string(self) -> str:
        return "Feedline"

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would drown the log."""
