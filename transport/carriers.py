"""The three ways that array buffers travel beside a reply: gRPC, shared memory and plain TCP."""

import contextlib
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.pipeline.rows import Items
from feedline.protos.executor_pb2 import Door, Payload, Replies, Reply
from feedline.transport import background, codec, doors, pool
from feedline.transport.arena import Arena, ArenaView
from feedline.transport.buffers import LARGE_BYTES, Bytes, Outgoing, compressor
from feedline.transport.channels import PART_BYTES

Write = Callable[[bytes], Awaitable[None]]
Receive = Callable[[], Awaitable[bytes]]
Packed = tuple[Reply, Sequence[Bytes]]
"""A reply, and the bytes that follow it."""


@dataclass
class Parcel:
    """Elements as they arrived. Whoever wants them pays for unpickling."""

    envelope: Any
    buffers: list[Any]
    compression: str

    def open(self) -> codec.Decoded:
        parts = [self.envelope, *self.buffers]
        if self.compression:
            parts = list(map(compressor(self.compression)[1], parts))
        return codec.decode(parts[0], parts[1:])


class Sender:
    """The gRPC carrier, and the base of the others: raw messages follow the reply."""

    trusted = True
    """Whether nobody else can read or change the buffers on their way."""

    def __init__(self, compression: str) -> None:
        self._compress = compressor(compression)[0] if compression else None

    def pack(self, elements: Items, reply: Reply) -> list[Bytes]:
        """Fills in the reply's payload, and returns what `send` has to send after it."""
        envelope, buffers = codec.encode(elements, trusted=self.trusted)
        reply.nbytes = max(reply.nbytes, len(envelope) + sum(each.nbytes for each in buffers))
        if self._compress:
            envelope = self._compress(envelope)
            buffers = [Outgoing.of(self._compress(each.contiguous().data)) for each in buffers]
        if len(envelope) < LARGE_BYTES:
            reply.payload.envelope = envelope
        else:
            buffers.insert(0, Outgoing.of(envelope))
        reply.payload.sizes.extend(each.nbytes for each in buffers)
        return self._stage(buffers, reply.payload)

    def _stage(self, buffers: list[Outgoing], payload: Payload) -> list[Bytes]:
        payload.carrier = "grpc"
        return [each.contiguous() for each in buffers]

    async def send(self, packed: Sequence[Packed], write: Write) -> None:
        await write(Replies(replies=[reply for reply, _ in packed]).SerializeToString())
        for reply, buffers in packed:
            await self._follow(reply.payload, buffers, write)

    async def _follow(self, payload: Payload, buffers: Sequence[Bytes], write: Write) -> None:
        await _write_parts(buffers, write)

    def free(self, offsets: Iterable[int], pooled: int) -> None:
        """Takes back the shared memory that the consumer is done with."""

    def close(self) -> None:
        pass


async def _write_parts(buffers: Sequence[Bytes], write: Write) -> None:
    part: list[memoryview] = []
    room = PART_BYTES
    for buffer in buffers:
        rest = buffer.data
        while len(rest):
            part.append(rest[:room])
            rest, room = rest[room:], room - len(part[-1])
            if not room:
                await write(b"".join(part))
                part, room = [], PART_BYTES
    if part:
        await write(b"".join(part))


class ShmSender(Sender):
    def __init__(self, compression: str, connection: socket.socket, door: Door) -> None:
        super().__init__(compression)
        with connection:
            arena = Arena()
            try:
                socket.send_fds(connection, [door.answer], [arena.descriptor])
            finally:
                os.close(arena.descriptor)
        self._arena: Arena | None = arena

    def _stage(self, buffers: list[Outgoing], payload: Payload) -> list[Bytes]:
        arena = self._arena
        offsets = arena.allocate(each.nbytes for each in buffers) if arena else None
        if arena is None or offsets is None:  # The user has gone, or holds the whole arena.
            return super()._stage(buffers, payload)
        payload.carrier = "shm"
        payload.offsets.extend(offsets)
        for buffer, offset in zip(buffers, offsets):
            buffer.copy_into(arena.memory, offset)
        return []

    def free(self, offsets: Iterable[int], pooled: int) -> None:
        if self._arena:
            self._arena.free(offsets, pooled)

    def close(self) -> None:
        self._arena = None


class _Wire:
    """A blocking socket, used from a thread, which moves a buffer in one release of the GIL."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._in_use = threading.Lock()

    async def send(self, buffers: Sequence[Bytes]) -> None:
        await self._move(self._socket.send, buffers)

    async def receive(self, buffers: Sequence[Bytes]) -> None:
        await self._move(lambda rest: self._socket.recv_into(rest, 0, socket.MSG_WAITALL), buffers)

    async def _move(self, move: Callable[[memoryview], int], buffers: Sequence[Bytes]) -> None:
        def run() -> None:
            with self._in_use:
                for buffer in buffers:
                    rest = buffer.data
                    while len(rest):
                        if not (count := move(rest)):
                            raise ConnectionResetError("the tcp carrier was closed")
                        rest = rest[count:]

        if buffers:
            await background.in_thread(run)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with self._in_use:
            self._socket.close()


def _secret_parts(payload: Payload) -> int:
    """The envelope is a pickle, and so never leaves TLS for a plain socket."""
    return 0 if payload.envelope else 1


class TcpSender(Sender):
    trusted = False

    def __init__(self, compression: str, connection: socket.socket, door: Door) -> None:
        super().__init__(compression)
        self._wire = _Wire(connection)
        connection.sendall(door.answer)

    def _stage(self, buffers: list[Outgoing], payload: Payload) -> list[Bytes]:
        staged = super()._stage(buffers, payload)
        payload.carrier = "tcp"
        return staged

    async def _follow(self, payload: Payload, buffers: Sequence[Bytes], write: Write) -> None:
        secret = _secret_parts(payload)
        await _write_parts(buffers[:secret], write)
        await self._wire.send(buffers[secret:])

    def close(self) -> None:
        self._wire.close()


class Receiver:
    """The consumer's end of whichever carrier each reply names."""

    def __init__(self, compression: str) -> None:
        self.carrier = "grpc"
        self._compression = compression
        self._arena: ArenaView | None = None
        self._wire: _Wire | None = None

    async def enter(self, door: Door, host: str) -> None:
        connection, descriptors = await background.in_thread(doors.enter, door, host)
        if descriptors:
            connection.close()
            self._arena, self.carrier = ArenaView(descriptors[0]), "shm"
        else:
            self._wire, self.carrier = _Wire(connection), "tcp"

    async def receive(self, payload: Payload, receive: Receive) -> Parcel:
        if payload.carrier == "shm" and self._arena:
            buffers = list(map(self._arena.array, payload.offsets, payload.sizes))
        else:
            buffers = list(map(pool.array, payload.sizes))
            secret = _secret_parts(payload) if payload.carrier == "tcp" else len(buffers)
            await _read_parts(buffers[:secret], receive)
            if self._wire:
                await self._wire.receive(buffers[secret:])
        return Parcel(payload.envelope or buffers.pop(0), buffers, self._compression)

    def freed(self) -> list[int]:
        return self._arena.freed() if self._arena else []

    def interrupt(self) -> None:
        """Ends a wait for the tcp carrier, which has no pings of its own."""
        if self._wire:
            self._wire.close()

    def close(self) -> None:
        self.interrupt()
        if self._arena:
            self._arena.close()
        self._arena = None


async def _read_parts(buffers: Sequence[Bytes], receive: Receive) -> None:
    part = memoryview(b"")
    for buffer in buffers:
        rest = buffer.data
        while len(rest):
            part = part or memoryview(await receive())
            count = min(len(rest), len(part))
            rest[:count] = part[:count]
            rest, part = rest[count:], part[count:]
