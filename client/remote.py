"""A cluster as a loader's service: its place in the job, its claims and its reads."""

import asyncio
import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from feedline.client import patience
from feedline.client.dispatcher import RETRY_SECONDS, Dispatcher, NotFoundError
from feedline.client.membership import LEAVE_SECONDS, Membership
from feedline.client.options import Options
from feedline.client.roster import Roster
from feedline.client.router import Router
from feedline.client.service import Reporter, Service, Ticket
from feedline.pipeline.errors import ServiceError
from feedline.pipeline.passes import CLOSED
from feedline.pipeline.planner import Layout
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos.executor_pb2 import Open
from feedline.transport import background
from feedline.transport.bundle import Packed

T = TypeVar("T")

ASK_SECONDS = 1.0
_HAND_BACK_SECONDS = 5.0


class Remote(Service):
    def __init__(self, address: str, dataset: Packed, options: Options) -> None:
        self._dispatcher = Dispatcher(address)
        self._loop = background.loop()
        self._options = options
        self._opening = Open(compression=options.compression or "")
        self._member = Membership(self._dispatcher, dataset, options)
        self._router = Router(self._dispatcher.key, options, self._opening)
        self._claiming = asyncio.Lock()
        self._claims: set[Future[Any]] = set()
        self._sequence = itertools.count(1)
        self._closed = False
        self._all_executors = 0

    def join(self, layout: Layout, reporter: Reporter) -> tuple[int, pb.PassReport | None]:
        def report() -> pb.ConsumerReport:
            latest = reporter()
            latest.costs.update(self._router.costs())
            return latest

        self._opening.block_length, self._opening.sharded = layout.block_length, layout.sharded
        self._loop.call_soon_threadsafe(
            self._member.start, layout, report, self._refreshed, self._judged
        )
        first = patience.wait(self._member.first, self._dispatcher.reason, self._options.timeout)
        return first.lanes, first.furthest if first.HasField("furthest") else None

    def _refreshed(self, refresh: pb.Refresh, roster: Roster) -> None:
        self._all_executors = refresh.all_executors
        self._router.refresh(refresh, roster)
        self.executors, self.stripes = self._router.width(), self._router.stripes()

    def _judged(self, verdict: pb.Verdict) -> None:
        self.outlook, self.claim_seconds = verdict.outlook, verdict.claim_seconds

    def check_ranks(self, *, ask: bool) -> None:
        if ask and self._options.job_name and self._options.count > 1:
            background.submit(self._member.ask(ASK_SECONDS)).result()
        if self._member.conflict:
            raise ServiceError(self._member.conflict)

    def submit(self, tickets: list[Ticket]) -> None:
        self._loop.call_soon_threadsafe(self._router.submit, tickets)

    def claim(self, request: pb.ClaimRequest) -> Future[Sequence[pb.Span]]:
        future = background.submit(self._claim(request))
        self._claims.add(future)
        future.add_done_callback(self._claims.discard)
        return future

    async def _claim(self, request: pb.ClaimRequest) -> Sequence[pb.Span]:
        async with self._claiming:
            request.consumer, request.sequence = self._member.id, next(self._sequence)
            while not self._closed:
                if self._member.expelled is not None:
                    raise self._member.expelled
                with contextlib.suppress(NotFoundError):  # It is about to join again.
                    try:
                        return list((await self._dispatcher.stub.Claim(request)).spans)
                    except grpc.aio.AioRpcError as error:
                        self._dispatcher.judge(error)
                await asyncio.sleep(RETRY_SECONDS)
        raise ValueError(CLOSED)

    def wait(self, future: Future[T]) -> T:
        if future.done():
            return future.result()
        reason = self._dispatcher.reason if future in self._claims else self._reason
        return patience.wait(future, reason, self._options.timeout)

    def _reason(self) -> tuple[str, bool]:
        links = [link for link in self._router.links.values() if not link.refusal]
        if busy := [link.executor.address for link in links if link.ready and link.tickets]:
            return f"the pipeline's functions, or a replay, on {', '.join(busy[:4])}.", False
        if not self._member.connected:
            return self._dispatcher.reason()
        if loading := [link.executor.address for link in links if not link.problem]:
            return f"the pipeline to load on {', '.join(loading[:4])}.", False
        if links:
            failures = "; ".join(f"{link.executor.address} ({link.problem})" for link in links[:4])
            return (
                f"an executor: this trainer, on {socket.gethostname()}, cannot reach {failures}. "
                "Check the worker's --host and --advertise-host."
            ), True
        if self._all_executors:
            return (
                f"a worker that meets target_workers={self._options.target_workers!r}: none of "
                f"the cluster's {self._all_executors} executors does."
            ), True
        address = self._dispatcher.address
        return f"a worker: none has joined. Run `feedline worker --dispatcher {address}`.", True

    def carriers(self) -> list[str]:
        return sorted({link.carrier for link in self._router.links.values() if link.carrier})

    def close(self) -> None:
        leaving = background.submit(self._close())
        if (
            threading.current_thread().name != background.THREAD_NAME
        ):  # The collector runs there too.
            with contextlib.suppress(TimeoutError):
                leaving.result(_HAND_BACK_SECONDS + 2 * LEAVE_SECONDS)

    async def _close(self) -> None:
        await self._router.close(ValueError(CLOSED))
        deadline = time.monotonic() + _HAND_BACK_SECONDS
        while self._claims and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        self._closed = True
        await self._member.leave()
        await self._dispatcher.close()
