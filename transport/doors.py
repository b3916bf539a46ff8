"""Sockets beside gRPC, to which a one-time token that was issued over TLS admits."""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import Iterable, Iterator

from feedline.protos.executor_pb2 import Door

_TOKEN_BYTES = 32
_PATIENCE_SECONDS = 5
_MAX_STRANGERS = 256


class Doorway:
    """A listening socket. Whoever shows no valid token is dropped without a byte in reply."""

    def __init__(self, listener: socket.socket, address: str) -> None:
        listener.setblocking(False)
        self._address = address
        self._expected: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._strangers: dict[asyncio.Task[None], None] = {}
        self._accepting = asyncio.create_task(self._accept(listener))

    @staticmethod
    def local() -> "Doorway":
        # An abstract socket leaves no file behind. It has no permissions, hence the token.
        name = f"@feedline-{secrets.token_hex(12)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(name.replace("@", "\0"))
        listener.listen(socket.SOMAXCONN)
        return Doorway(listener, name)

    @staticmethod
    def tcp(host: str, ports: Iterable[int]) -> "Doorway":
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        for port in ports:
            with contextlib.suppress(OSError):
                listener = socket.create_server((host, port), family=family)
                return Doorway(listener, str(listener.getsockname()[1]))
        raise OSError("no port is free for the tcp carrier; --port-range needs two per executor")

    @contextlib.contextmanager
    def expect(self) -> Iterator[tuple[Door, asyncio.Future[socket.socket]]]:
        token, answer = secrets.token_bytes(_TOKEN_BYTES), secrets.token_bytes(_TOKEN_BYTES)
        arrival = self._expected[token] = asyncio.get_running_loop().create_future()
        try:
            yield Door(address=self._address, token=token, answer=answer), arrival
        finally:
            self._expected.pop(token, None)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                visitor, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Out of descriptors, or the visitor has gone again.
                await asyncio.sleep(0.1)
                continue
            if len(self._strangers) >= _MAX_STRANGERS:
                next(iter(self._strangers)).cancel()
            task = asyncio.create_task(self._admit(visitor))
            self._strangers[task] = None
            task.add_done_callback(self._strangers.pop)
            await asyncio.sleep(0)

    async def _admit(self, visitor: socket.socket) -> None:
        with visitor, contextlib.suppress(OSError):
            arrival = self._expected.pop(await _read_token(visitor), None)
            if arrival is not None and not arrival.done():
                arrival.set_result(visitor.dup())


async def _read_token(connection: socket.socket) -> bytes:
    loop, token = asyncio.get_running_loop(), b""
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while len(token) < _TOKEN_BYTES:
            part = await loop.sock_recv(connection, _TOKEN_BYTES - len(token))
            if not part:
                raise ConnectionResetError
            token += part
    return token


def enter(door: Door, host: str) -> tuple[socket.socket, list[int]]:
    """Connects, and returns the descriptors that came with the executor's proof. It blocks."""
    if door.address.startswith("@"):
        connection = socket.socket(socket.AF_UNIX)
    else:
        connection = socket.create_connection((host, int(door.address)), _PATIENCE_SECONDS)
    try:
        connection.settimeout(_PATIENCE_SECONDS)
        if connection.family == socket.AF_UNIX:
            connection.connect(door.address.replace("@", "\0"))
        connection.sendall(door.token)
        answer, descriptors, _, _ = socket.recv_fds(connection, _TOKEN_BYTES, 1)
        if not hmac.compare_digest(answer, door.answer):
            for descriptor in descriptors:
                os.close(descriptor)
            raise ConnectionRefusedError("what answered is not the executor")
    except BaseException:
        connection.close()
        raise
    connection.settimeout(None)
    return connection, descriptors
