"""A consumer's connection to one executor. It runs on the background loop."""

import asyncio
import contextlib
import copy
import functools
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from typing import Any

import grpc

from feedline.client.options import Options
from feedline.client.service import Delivery, Ticket
from feedline.protos.dispatcher_pb2 import ExecutorInfo
from feedline.protos.executor_pb2 import Open, Reply, Request, RestartPoint
from feedline.transport import addresses, background, channels, executor_rpc
from feedline.transport.carriers import Receiver
from feedline.transport.credentials import Key

Points = defaultdict[int, deque[tuple[int, RestartPoint]]]
"""For each lane, the latest restart points to arrive, with their epochs."""

_RETRY_SECONDS = 0.2


class _Refused(Exception):
    pass


class Link:
    def __init__(self, executor: ExecutorInfo, key: Key, options: Options, points: Points) -> None:
        self.executor = executor
        self.local = executor.host == addresses.this_host()
        self.ready = False
        self.problem = ""
        """Why the last attempt to connect failed, until one succeeds."""
        self.refusal = ""
        """Why the executor will never run this job."""
        self.carrier = ""
        self.cost = 0.0
        self.tickets: deque[Ticket] = deque()
        self.last_serial = -1
        self._key = key
        self._options = options
        self._points = points
        self._outbox: asyncio.Queue[Ticket] = asyncio.Queue()
        self._running: asyncio.Task[None] | None = None

    @property
    def failing(self) -> bool:
        return bool(self.problem or self.refusal)

    def start(
        self, opening: Open, changed: Callable[[list[Ticket]], None], answered: Callable[[], None]
    ) -> asyncio.Task[None]:
        """When it becomes ready or fails, it calls `changed` with the tickets that it lost."""
        self._running = background.spawn(self._run(opening, changed, answered))
        return self._running

    def stop(self) -> None:
        if self._running is not None:
            self._running.cancel()

    def send(self, ticket: Ticket) -> None:
        self.tickets.append(ticket)
        self.last_serial = ticket.serial
        self._outbox.put_nowait(ticket)

    async def _run(
        self, opening: Open, changed: Callable[[list[Ticket]], None], answered: Callable[[], None]
    ) -> None:
        async with channels.connect(self.executor.address, self._key) as channel:
            while not self.refusal:
                call, known = executor_rpc.call_read(channel), self.problem
                receiver = Receiver(self._options.compression or "")
                call.add_done_callback(lambda _, receiver=receiver: receiver.interrupt())
                try:
                    await self._open(call, receiver, opening)
                    changed([])
                    await self._serve(call, receiver, answered)
                except _Refused as refusal:
                    self.refusal = str(refusal)
                except Exception as error:  # Whatever it was, the reads must go elsewhere.
                    self.problem = channels.brief(error)
                finally:
                    call.cancel()
                    receiver.close()
                    news = self.ready or self.refusal or not known
                    lost, self.ready = list(self.tickets), False
                    self.tickets, self._outbox = deque(), asyncio.Queue()
                    if news:
                        changed(lost)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _open(self, call: Any, receiver: Receiver, opening: Open) -> None:
        request, wanted = copy.copy(opening), self._options.data_transfer_protocol
        # Equal host names prove nothing, and containers differ: connecting is the test.
        request.carrier = "shm" if wanted == "auto" else wanted
        await call.write(Request(open=request))
        door, why = (await _reply(call)).door, "the worker does not offer it"
        if door.token:
            try:
                await receiver.enter(door, addresses.split(self.executor.address)[0])
            except OSError as error:
                why = (
                    "it is not on this host" if wanted == "shm" else f"port {door.address}: {error}"
                )
        await call.write(Request(open=Open(carrier=receiver.carrier)))
        await _reply(call)
        if wanted not in ("auto", receiver.carrier):
            raise _Refused(
                f"data_transfer_protocol={wanted!r} cannot be used with the executor at "
                f'{self.executor.address}: {why}. "auto" works with any.'
            )
        self.ready, self.problem, self.carrier = True, "", receiver.carrier
        self.local |= receiver.carrier == "shm"

    async def _serve(self, call: Any, receiver: Receiver, answered: Callable[[], None]) -> None:
        async def write() -> None:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                while True:
                    request = Request(reads=[(await self._outbox.get()).read])
                    while not self._outbox.empty() and request.ByteSize() < channels.PART_BYTES:
                        request.reads.append(self._outbox.get_nowait().read)
                    request.freed.extend(receiver.freed())
                    await call.write(request)

        writing = background.spawn(write())
        try:
            while True:
                for reply in await executor_rpc.next_replies(call):
                    await self._deliver(reply, call, receiver)
                answered()
        finally:
            writing.cancel()

    async def _deliver(self, reply: Reply, call: Any, receiver: Receiver) -> None:
        receive = functools.partial(executor_rpc.next_message, call)
        elements: Callable[[], Any] = list
        if reply.HasField("payload"):
            elements = (await receiver.receive(reply.payload, receive)).open
        self.cost, read = reply.steady_cost, self.tickets[0].read
        if reply.restart_point.packed:
            point = RestartPoint(
                position=reply.restart_point.position, packed=reply.restart_point.packed
            )
            self._points[read.lane].append((read.epoch, point))
        with contextlib.suppress(InvalidStateError):  # The pass has been left.
            self.tickets.popleft().future.set_result(
                Delivery(reply, elements, self.executor.address)
            )


async def _reply(call: Any) -> Reply:
    (reply,) = await executor_rpc.next_replies(call)
    if reply.error:
        raise _Refused(reply.error)
    return reply
