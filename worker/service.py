"""An executor's gRPC service."""

import asyncio
import contextlib
import functools
import socket
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import grpc

from feedline.pipeline.errors import ServiceError
from feedline.protos.executor_pb2 import LeftoversRequest, Open, Reply, Request
from feedline.transport import addresses, channels, executor_rpc, memfd
from feedline.transport.carriers import Sender, ShmSender, TcpSender
from feedline.transport.credentials import Key
from feedline.transport.doors import Doorway
from feedline.worker import leftovers
from feedline.worker.breadcrumb import Breadcrumb
from feedline.worker.compute import Compute, Line
from feedline.worker.library import Held, Library
from feedline.worker.outbox import Outbox
from feedline.worker.reading import Reading
from feedline.worker.settings import Settings
from feedline.worker.window import DEFAULT_CACHE_BYTES, Cache


class Service:
    def __init__(self, settings: Settings, key: Key, compute: Compute, crumb: Breadcrumb) -> None:
        self._server, port = channels.listen(settings.host, settings.port_range(), key)
        self.address = addresses.join(settings.advertise_host, port)
        self._name = f"{socket.gethostname()} ({self.address})"
        self._settings = settings
        self._key = key
        self._compute = compute
        self._crumb = crumb
        dispatcher = channels.dispatcher_stub(
            channels.connect_to_dispatcher(settings.dispatcher, key)
        )
        budget = DEFAULT_CACHE_BYTES if settings.cache_bytes is None else settings.cache_bytes
        self._library = Library(self._name, dispatcher, compute, Cache(budget), crumb)
        self._doorways: dict[str, Doorway] = {}
        self._intakes: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._server.add_generic_rpc_handlers([executor_rpc.handlers(self._read, self._leftovers)])
        await self._server.start()

    async def drain(self, seconds: float) -> None:
        """Answers the reads that it has, and takes no more."""
        for intake in self._intakes:
            intake.cancel()
        await self._server.stop(seconds)

    async def _read(self, requests: AsyncIterator[Request], context: Any) -> None:
        first = await anext(requests, Request())
        if not first.HasField("open"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "A call starts with an Open.")
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(channels.until_hang_up())
            try:
                sender = await self._sender(first.open, requests, context)
                stack.callback(sender.close)
                if first.open.job in self._settings.unloadable:
                    raise ServiceError(
                        f"Loading the pipeline crashes the executors of worker {self._name}, or "
                        "uses up their memory. The worker's log may say more."
                    )
                held = await stack.enter_async_context(self._library.borrow(first.open, sender))
            except (ServiceError, ImportError, OSError) as error:
                named = isinstance(error, ServiceError)
                message = str(error) if named else f"On worker {self._name}: {error}"
                await _say(Reply(error=message), context)
                return
            await _say(Reply(), context)
            await self._serve(first.open.job, held, sender, requests, context)

    async def _sender(
        self, request: Open, requests: AsyncIterator[Request], context: Any
    ) -> Sender:
        """The consumer's next request says whether it could get through the door."""
        plain = Sender(request.compression)
        doorway = self._doorway(request.carrier)
        if doorway is None:
            await _say(Reply(), context)
            await anext(requests, None)
            return plain
        with doorway.expect() as (door, arrival):
            await _say(Reply(door=door), context)
            verdict: asyncio.Future[Any] = asyncio.ensure_future(anext(requests, None))
            try:
                await asyncio.wait([arrival, verdict], return_when=asyncio.FIRST_COMPLETED)
                kind, sender = ShmSender if request.carrier == "shm" else TcpSender, plain
                with contextlib.suppress(OSError):
                    sender = (
                        kind(request.compression, arrival.result(), door)
                        if arrival.done()
                        else plain
                    )
                through = await verdict
            finally:
                verdict.cancel()
        if through is not None and through.open.carrier == request.carrier:
            return sender
        sender.close()
        return plain

    def _doorway(self, carrier: str) -> Doorway | None:
        if carrier not in self._doorways:
            if carrier == "tcp":
                self._doorways[carrier] = Doorway.tcp(
                    self._settings.host, self._settings.port_range()
                )
            elif carrier == "shm" and memfd.AVAILABLE:
                self._doorways[carrier] = Doorway.local()
        return self._doorways.get(carrier)

    async def _serve(
        self, job: str, held: Held, sender: Sender, requests: AsyncIterator[Request], context: Any
    ) -> None:
        reading = Reading(self._name, job, held, sender, self._crumb)
        outbox = Outbox()
        line: Line = deque()

        async def take_in() -> None:
            fetched_for = None
            async for request in requests:
                sender.free(request.freed, max((r.pooled_bytes for r in request.reads), default=0))
                for read in request.reads:
                    parcels = {}
                    held.readers[sender] = frozenset([read.epoch, *read.live_epochs])
                    held.shared |= read.keep
                    if held.job.awaits_leftovers(read) and read.epoch != fetched_for:
                        fetched_for = read.epoch
                        parcels = await leftovers.fetch(job, read, self.address, self._key)
                    await outbox.wait_for_room()
                    work = functools.partial(reading.answer, read, parcels)
                    outbox.put(self._compute.submit(work, line))

        def end_intake(task: asyncio.Task[None]) -> None:
            self._intakes.discard(task)
            outbox.end()
            if not task.cancelled():
                task.exception()  # A request that does not parse ends the call, and that is all.

        intake = asyncio.create_task(take_in())
        self._intakes.add(intake)
        intake.add_done_callback(end_intake)
        try:
            while replies := await outbox.take():
                await sender.send(replies, context.write)
                del replies  # They may be large, and the next may be long in coming.
        finally:
            reading.closed = True
            intake.cancel()
            for _, future in line.copy():
                future.cancel()

    async def _leftovers(self, request: LeftoversRequest, context: Any) -> None:
        if held := self._library.jobs.get(request.job):
            packed = await self._compute.submit(functools.partial(leftovers.packed, held, request))
            with channels.until_hang_up():
                await Sender("").send([packed], context.write)


async def _say(reply: Reply, context: Any) -> None:
    await Sender("").send([(reply, ())], context.write)
