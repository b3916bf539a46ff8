"""The gRPC shell round the state machine. Nothing is acknowledged before the journal has it."""

import asyncio
import contextlib
import functools
import itertools
import json
import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import grpc
import xxhash

from feedline.dispatcher import schedule
from feedline.dispatcher.journal import Journal
from feedline.dispatcher.records import Consumer, Dataset, NotYet, Refusal, Unknown
from feedline.dispatcher.state import State
from feedline.dispatcher.status import status_of
from feedline.protos import dispatcher_pb2 as pb
from feedline.transport import background, channels
from feedline.transport.limits import MAX_DATASET_BYTES

_log = logging.getLogger("feedline.dispatcher")
_TICK_SECONDS = 0.5
_CONSUMERS_PER_COMMIT_MS = 50

Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])


def _refusing(method: Method) -> Method:
    @functools.wraps(method)
    async def guarded(self: "Service", request: Any, context: Any) -> Any:
        try:
            with channels.until_hang_up():
                return await method(self, request, context)
        except Unknown as refusal:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(refusal))
        except NotYet as refusal:
            await context.abort(grpc.StatusCode.ABORTED, str(refusal))
        except Refusal as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal)[:2000])

    return guarded  # type: ignore[return-value]


class Service:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.state = State(journal.records(), time.monotonic())
        self._parts: dict[str, list[bytes]] = {}  # Of datasets that are not journaled yet.
        self._wakeups: dict[str, set[asyncio.Event]] = {}
        self._changed = asyncio.Event()
        self._connections = itertools.count()
        self._failing = False

    async def run(self) -> None:
        """Expires what is overdue and pushes task changes, until it is cancelled."""
        ticked = time.monotonic()
        while True:
            await background.set_within(self._changed, _TICK_SECONDS)
            self._changed.clear()
            now = time.monotonic()
            if now - ticked > 4 * _TICK_SECONDS:
                self.state.postpone(now - ticked)
            if now - ticked >= _TICK_SECONDS:
                ticked = now
                self.state.expire(now)
                self.state.assess()
                with contextlib.suppress(NotYet):
                    self._commit()
            self._settle()
            await asyncio.sleep(schedule.GATHER_SECONDS)

    def _settle(self, newcomer: Consumer | None = None) -> None:
        for job in self.state.settle(time.monotonic(), newcomer):
            for consumer in job.consumers:
                for wakeup in self._wakeups.get(consumer, ()):
                    wakeup.set()
        self._note_changes()

    def _note_changes(self) -> None:
        if self.state.schedule.changed:
            self._changed.set()

    async def _commit_together(self) -> None:
        """Among many consumers, each waits a moment so that one disk flush serves several."""
        if milliseconds := len(self.state.consumers) // _CONSUMERS_PER_COMMIT_MS:
            await asyncio.sleep(milliseconds / 1000)
        self._commit()

    def _commit(self) -> None:
        if not self.state.unsaved:
            return
        parts = {name: data for name, data in self._parts.items() if name in self.state.datasets}
        try:
            self._journal.write(self.state.unsaved, parts)
        except sqlite3.Error as error:
            message = f"the dispatcher cannot write its journal {self._journal.path}: {error}"
            if not self._failing:
                _log.error("Holding back new jobs and claims, because %s", message)
            self._failing = True
            raise NotYet(message) from None
        self.state.unsaved.clear()
        self._parts.clear()
        self._failing = False

    @_refusing
    async def Register(self, parts: AsyncIterator[pb.DatasetPart], context: Any) -> pb.DatasetInfo:
        info, size, digest = pb.DatasetInfo(), 0, xxhash.xxh3_128()
        datas: list[bytes] = []
        async for part in parts:
            info.MergeFrom(part.info)
            datas += filter(None, [part.data])
            digest.update(part.data)
            if (size := size + len(part.data)) > MAX_DATASET_BYTES:
                raise Refusal(f"A dataset may have {MAX_DATASET_BYTES >> 20} MB at most.")
        if digest.hexdigest() != info.digest:
            raise Refusal("The dataset's bytes do not match their digest.")
        new = info.id not in self.state.datasets
        dataset = self.state.register(info, time.monotonic())
        if new:
            self._parts[dataset.id] = datas
        try:
            self._commit()
        except NotYet:
            if new:  # One that does not fit on the disk must not hold up everything else.
                self.state.forget(dataset)
                del self._parts[dataset.id]
            raise
        return _info(dataset)

    @_refusing
    async def Describe(self, name: pb.DatasetName, context: Any) -> pb.DatasetInfo:
        return _info(self.state.dataset(name.id))

    @_refusing
    async def Fetch(self, name: pb.DatasetName, context: Any) -> None:
        self.state.dataset(name.id)
        for number in itertools.count():
            if (data := self._journal.part(name.id, number)) is None:
                return
            await context.write(pb.DatasetPart(data=data))

    @_refusing
    async def Attend(self, reports: AsyncIterator[pb.WorkerReport], context: Any) -> None:
        connection, worker = next(self._connections), ""
        try:
            async for report in reports:
                if not worker:
                    _log.info("Worker %s joined from %s", worker := report.id, report.host)
                report.id = worker
                self.state.attend(report, connection)
                self._changed.set()
                await context.write(pb.Empty())
        finally:
            if worker:
                _log.info("Worker %s left", worker)
            self.state.depart(worker, connection)
            self._changed.set()

    @_refusing
    async def Join(self, request: pb.JoinRequest, context: Any) -> None:
        consumer, wakeup = self.state.join(request, time.monotonic()), asyncio.Event()
        self._wakeups.setdefault(consumer.id, set()).add(wakeup)
        try:
            if not request.job:  # A rank that comes back needs no promise kept.
                await self._commit_together()
            known = schedule.NOTHING
            while consumer.id in self.state.consumers:
                if known is schedule.NOTHING:
                    self._settle(consumer)
                wakeup.clear()
                refresh, known = self.state.refresh(consumer, known)
                least = max(self.state.jobs[consumer.job].gathering, 0.01)
                await context.write(refresh)
                await background.set_within(wakeup, max(request.refresh_ms / 1000, least))
        finally:
            self._wakeups[consumer.id].remove(wakeup)
            if not self._wakeups[consumer.id]:
                del self._wakeups[consumer.id]
            self.state.disconnect(consumer, time.monotonic())

    @_refusing
    async def Report(self, reports: AsyncIterator[pb.ConsumerReport], context: Any) -> None:
        async for report in reports:
            verdict = self.state.report(report, time.monotonic())
            self._note_changes()
            await context.write(verdict)

    @_refusing
    async def Claim(self, request: pb.ClaimRequest, context: Any) -> pb.ClaimReply:
        spans = self.state.claim(request)
        await self._commit_together()
        return pb.ClaimReply(spans=[pb.Span(start=start, stop=stop) for start, stop in spans])

    @_refusing
    async def Leave(self, report: pb.ConsumerReport, context: Any) -> pb.Empty:
        self.state.leave(report.consumer, time.monotonic(), report.usage)
        self._note_changes()
        await self._commit_together()
        return pb.Empty()

    async def Status(self, request: pb.Empty, context: Any) -> pb.StatusReply:
        return pb.StatusReply(json=json.dumps(status_of(self.state)))


def _info(dataset: Dataset) -> pb.DatasetInfo:
    return pb.DatasetInfo(
        id=dataset.id,
        digest=dataset.digest,
        fingerprint=dataset.fingerprint,
        plan=dataset.plan,
        kept=dataset.kept,
    )
