"""A consumer's place in a job: joins it, reports, and joins again after a break."""

import asyncio
import contextlib
import copy
import logging
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from feedline.client.dispatcher import RETRY_SECONDS, Dispatcher
from feedline.client.options import Options
from feedline.client.roster import Roster
from feedline.client.service import Reporter
from feedline.pipeline.errors import ServiceError
from feedline.pipeline.planner import Layout
from feedline.protos import dispatcher_pb2 as pb
from feedline.transport import addresses, background
from feedline.transport.bundle import Packed, plan_in

_log = logging.getLogger("feedline")
_REFRESH_MS = 10_000
_FIRST_REPORT_SECONDS = 0.5
LEAVE_SECONDS = 1.0


class Membership:
    """Its methods run on the background loop. Other threads may read its attributes."""

    def __init__(self, dispatcher: Dispatcher, dataset: Packed, options: Options) -> None:
        self.id = uuid.uuid4().hex
        self.first: Future[pb.Refresh] = Future()
        self.connected = False
        self.conflict = ""
        """Why the job's ranks cannot go on."""
        self.expelled: ServiceError | None = None
        """Why the dispatcher does not take it back."""
        self._dispatcher = dispatcher
        self._dataset = dataset
        self._options = options
        self._reporter: Reporter = pb.ConsumerReport
        self._refreshed: Callable[[pb.Refresh, Roster], None] = _ignore
        self._judged: Callable[[pb.Verdict], None] = _ignore
        self._staying: list[asyncio.Task[None]] = []
        self._asked = asyncio.Event()
        self._answered = asyncio.Event()

    def start(
        self,
        layout: Layout,
        reporter: Reporter,
        refreshed: Callable[[pb.Refresh, Roster], None],
        judged: Callable[[pb.Verdict], None],
    ) -> None:
        self._reporter, self._refreshed, self._judged = reporter, refreshed, judged
        self._staying.append(background.spawn(self._stay(layout)))

    def _request(self, layout: Layout) -> pb.JoinRequest:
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
            consumer=self.id,
            index=options.index,
            count=options.count,
            last_step=(options.last_step or "") if options.count > 1 else "",
            trainer=options.trainer,
            host=addresses.this_host(),
            tags=options.tags,
            local_only=options.target_workers == "local",
            refresh_ms=options.task_refresh_interval_hint_ms or _REFRESH_MS,
        )

    async def _stay(self, layout: Layout) -> None:
        """Ranks go on reading while this waits for the dispatcher to come back."""
        request = self._request(layout)
        while True:
            try:
                await self._dispatcher.retried(lambda: self._attend(request))
            except ServiceError as raised:
                error = copy.copy(raised)  # Without the traceback, which holds the connection.
                if not self.first.done():
                    self.first.set_exception(error)
                    return
                if self.expelled is None and self._options.mode != "queue":
                    _log.warning("Reading on from the workers known so far. %s", error)
                self.expelled = error
                await asyncio.sleep(10 * RETRY_SECONDS)
            await asyncio.sleep(RETRY_SECONDS)

    async def _attend(self, request: pb.JoinRequest) -> None:
        try:
            await self._follow(request)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND or self._dataset.data is None:
                raise
            await self._dispatcher.stub.Register(self._dataset.parts())
            await self._attend(request)

    async def _follow(self, request: pb.JoinRequest) -> None:
        call, roster = self._dispatcher.stub.Join(request), Roster()
        reporting: list[asyncio.Task[None]] = []
        try:
            while (refresh := await call.read()) is not grpc.aio.EOF:
                request.job, request.spec.lanes = refresh.job, refresh.lanes
                self.connected, self.expelled, self.conflict = True, None, refresh.error
                self._refreshed(refresh, roster := roster.after(refresh))
                reporting = reporting or [background.spawn(self._keep_reporting())]
                if not self.first.done():
                    self.first.set_result(refresh)
        finally:
            self.connected = False
            call.cancel()
            await background.end(reporting)

    async def _keep_reporting(self) -> None:
        while True:
            call, pause = self._dispatcher.stub.Report(), _FIRST_REPORT_SECONDS
            try:
                with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                    while verdict := await self._report(call, pause):
                        pause = verdict.pause
            finally:
                call.cancel()
                self._take_askers().set()
            await asyncio.sleep(RETRY_SECONDS)

    async def _report(self, call: Any, pause: float) -> pb.Verdict | None:
        await background.set_within(self._asked, pause)
        askers = self._take_askers()
        try:
            await call.write(self._latest())
            if (verdict := await call.read()) is grpc.aio.EOF:
                return None
            self.conflict = verdict.error
            self._judged(verdict)
            return verdict  # type: ignore[no-any-return]
        finally:
            askers.set()

    def _take_askers(self) -> asyncio.Event:
        """Whoever asks from now on waits for a later report."""
        self._asked.clear()
        answered, self._answered = self._answered, asyncio.Event()
        return answered

    def _latest(self) -> pb.ConsumerReport:
        report = self._reporter()
        report.consumer = self.id
        return report

    async def ask(self, seconds: float) -> None:
        """Reports now, and waits so long for the verdict."""
        if self.connected:
            self._asked.set()
            await background.set_within(self._answered, seconds)

    async def leave(self) -> None:
        connected = self.connected
        await background.end(self._staying)
        if connected:
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self._dispatcher.stub.Leave(self._latest(), timeout=LEAVE_SECONDS)
        self._reporter, self._refreshed, self._judged = pb.ConsumerReport, _ignore, _ignore


def _ignore(*news: object) -> None:
    pass
