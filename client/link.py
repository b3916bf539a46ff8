"""A consumer's connection to one executor. It runs on the background loop."""

import asyncio
import contextlib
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
from feedline.transport import addresses, channels, executor_rpc
from feedline.transport.carriers import Receiver
from feedline.transport.credentials import Key

Points = defaultdict[int, deque[tuple[int, RestartPoint]]]
"""For each lane, the latest restart points to arrive, with their epochs."""

_RETRY_SECONDS = 0.2


class _Refused(Exception):
    pass


class Link:
    """Calls `changed` with the tickets that it lost whenever it may take more or less work."""

    def __init__(
        self,
        executor: ExecutorInfo,
        key: Key,
        options: Options,
        opening: Callable[[], Open],
        changed: Callable[[list[Ticket]], None],
        points: Points,
    ) -> None:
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
        self._opening = opening
        self._changed = changed
        self._points = points
        self._outbox: asyncio.Queue[Ticket] = asyncio.Queue()
        self.running = asyncio.create_task(self._run())

    def send(self, ticket: Ticket) -> None:
        self.tickets.append(ticket)
        self.last_serial = ticket.serial
        self._outbox.put_nowait(ticket)

    async def _run(self) -> None:
        async with channels.connect(self.executor.address, self._key) as channel:
            while not self.refusal:
                call, receiver = (
                    executor_rpc.call_read(channel),
                    Receiver(self._options.compression or ""),
                )
                call.add_done_callback(lambda _, receiver=receiver: receiver.interrupt())
                try:
                    await self._open(call, receiver)
                    await self._serve(call, receiver)
                except _Refused as refusal:
                    self.refusal = str(refusal)
                except Exception as error:  # Whatever it was, the reads must go elsewhere.
                    self.problem = channels.brief(error)
                finally:
                    call.cancel()
                    receiver.close()
                    lost, self.ready = list(self.tickets), False
                    self.tickets, self._outbox = deque(), asyncio.Queue()
                    self._changed(lost)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _open(self, call: Any, receiver: Receiver) -> None:
        request, wanted = self._opening(), self._options.data_transfer_protocol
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
        self._changed([])

    async def _serve(self, call: Any, receiver: Receiver) -> None:
        async def write() -> None:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                while True:
                    read = (await self._outbox.get()).read
                    await call.write(Request(read=read, freed=receiver.freed()))

        writing = asyncio.create_task(write())
        try:
            while True:
                await self._deliver(functools.partial(executor_rpc.next_message, call), receiver)
                self._changed([])
        finally:
            writing.cancel()

    async def _deliver(self, receive: Any, receiver: Receiver) -> None:
        reply = Reply.FromString(await receive())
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
    reply = Reply.FromString(await executor_rpc.next_message(call))
    if reply.error:
        raise _Refused(reply.error)
    return reply
