"""A cluster as a loader's service: joins the job, stays in it, and routes its reads."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from feedline.client import patience
from feedline.client.dispatcher import RETRY_SECONDS, Dispatcher, NotFoundError
from feedline.client.options import Options
from feedline.client.router import Router
from feedline.client.service import Reporter, Service, Ticket
from feedline.pipeline.errors import ServiceError
from feedline.pipeline.passes import CLOSED
from feedline.pipeline.planner import Layout
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos.executor_pb2 import Open
from feedline.transport import addresses, background
from feedline.transport.bundle import Packed, plan_in

T = TypeVar("T")

_log = logging.getLogger("feedline")
_REFRESH_MS = 10_000
_REPORT_SECONDS = 0.5
_ASK_SECONDS = 1.0
_LEAVE_SECONDS = 1.0
_HAND_BACK_SECONDS = 5.0


class Remote(Service):
    def __init__(self, address: str, dataset: Packed, options: Options) -> None:
        self._dispatcher = Dispatcher(address)
        self._loop = background.loop()
        self._dataset = dataset
        self._options = options
        self._id = uuid.uuid4().hex
        self._opening = Open(compression=options.compression or "")
        self._router = Router(self._dispatcher.key, options, self._opening)
        self._reporter: Reporter = pb.ConsumerReport
        self._first: Future[pb.Refresh] = Future()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._claiming = asyncio.Lock()
        self._claims: set[Future[Any]] = set()
        self._sequence = itertools.count(1)
        self._connected = self._closed = False
        self._all_executors = 0
        self._conflict = ""
        self._expelled: ServiceError | None = None

    def join(self, layout: Layout, reporter: Reporter) -> tuple[int, pb.PassReport | None]:
        self._reporter = reporter
        self._opening.block_length, self._opening.sharded = layout.block_length, layout.sharded
        self._loop.call_soon_threadsafe(self._start, self._join_request(layout))
        first = patience.wait(self._first, self._dispatcher.reason, self._options.timeout)
        return first.lanes, first.furthest if first.HasField("furthest") else None

    def _join_request(self, layout: Layout) -> pb.JoinRequest:
        options, info = self._options, self._dataset.info
        plan = plan_in(info)
        return pb.JoinRequest(
            spec=pb.JobSpec(
                name=options.job_name or "",
                dataset=info.id,
                fingerprint=info.fingerprint,
                signature=plan.signature,
                mode=options.mode,
                lanes=layout.lanes,
                block_length=layout.block_length,
                sharded=layout.sharded,
                indexed=layout.indexed(plan),
            ),
            consumer=self._id,
            index=options.index,
            count=options.count,
            last_step=(options.last_step or "") if options.count > 1 else "",
            trainer=options.trainer,
            host=addresses.this_host(),
            tags=options.tags,
            local_only=options.target_workers == "local",
            refresh_ms=options.task_refresh_interval_hint_ms or _REFRESH_MS,
        )

    def _start(self, request: pb.JoinRequest) -> None:
        self._tasks |= {
            asyncio.create_task(self._stay(request)),
            asyncio.create_task(self._keep_reporting()),
        }

    async def _stay(self, request: pb.JoinRequest) -> None:
        """Ranks go on reading while this waits for the dispatcher to come back."""
        while True:
            try:
                await self._dispatcher.retried(lambda: self._attend(request))
            except ServiceError as error:
                if not self._first.done():
                    self._first.set_exception(error)
                    return
                if self._expelled is None and self._options.mode != "queue":
                    _log.warning("Reading on from the workers known so far. %s", error)
                self._expelled = error
                await asyncio.sleep(10 * RETRY_SECONDS)
            await asyncio.sleep(RETRY_SECONDS)

    async def _attend(self, request: pb.JoinRequest) -> None:
        try:
            async for refresh in self._dispatcher.stub.Join(request):
                request.job, request.spec.lanes = refresh.job, refresh.lanes
                self._refresh(refresh)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND or self._dataset.data is None:
                raise
            await self._dispatcher.stub.Register(self._dataset.parts())
            await self._attend(request)
        finally:
            self._connected = False

    def _refresh(self, refresh: pb.Refresh) -> None:
        self._connected, self._expelled = True, None
        self._conflict, self._all_executors = refresh.error, refresh.all_executors
        self._router.refresh(refresh)
        self.executors = max(1, len(self._router.links))
        numbers = {name: number for number, name in enumerate(self._router.links)}
        self.stripes = [numbers.get(name, -1 - i) for i, name in enumerate(self._router.tasks)]
        if not self._first.done():
            self._first.set_result(refresh)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._report(None)

    async def _report(self, timeout: float | None) -> None:
        if not self._connected:
            return
        with contextlib.suppress(grpc.aio.AioRpcError):
            verdict = await self._dispatcher.stub.Report(self._latest(), timeout=timeout)
            self._conflict, self.outlook = verdict.error, verdict.outlook

    def _latest(self) -> pb.ConsumerReport:
        report = self._reporter()
        report.consumer = self._id
        report.costs.update(
            {name: link.cost for name, link in self._router.links.items() if link.cost}
        )
        return report

    def check_ranks(self, *, ask: bool) -> None:
        if ask and self._options.job_name and self._options.count > 1:
            background.submit(self._report(_ASK_SECONDS)).result()
        if self._conflict:
            raise ServiceError(self._conflict)

    def submit(self, tickets: list[Ticket]) -> None:
        self._loop.call_soon_threadsafe(self._router.submit, tickets)

    def claim(self, request: pb.ClaimRequest) -> Future[Sequence[pb.Span]]:
        future = background.submit(self._claim(request))
        self._claims.add(future)
        future.add_done_callback(self._claims.discard)
        return future

    async def _claim(self, request: pb.ClaimRequest) -> Sequence[pb.Span]:
        async with self._claiming:
            request.consumer, request.sequence = self._id, next(self._sequence)
            while not self._closed:
                if self._expelled is not None:
                    raise self._expelled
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
        if not self._connected:
            return self._dispatcher.reason()
        if loading := [link.executor.address for link in links if not link.problem]:
            return f"the pipeline to load on {', '.join(loading[:4])}.", False
        if links:
            failures = "; ".join(f"{link.executor.address} ({link.problem})" for link in links[:4])
            return (
                f"an executor: this trainer, on {addresses.this_host().partition('/')[0]}, cannot "
                f"reach {failures}. Check the worker's --host and --advertise-host."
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
                leaving.result(_HAND_BACK_SECONDS + 2 * _LEAVE_SECONDS)

    async def _close(self) -> None:
        await self._router.close(ValueError(CLOSED))
        deadline = time.monotonic() + _HAND_BACK_SECONDS
        while self._claims and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        self._closed, connected = True, self._connected
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if connected:
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self._dispatcher.stub.Leave(self._latest(), timeout=_LEAVE_SECONDS)
        await self._dispatcher.close()
