"""A worker: keeps its executors running, and tells the dispatcher about them."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import platform
import signal
import time
import uuid
from collections import Counter, deque
from typing import Any

import grpc

from feedline.pipeline.errors import ServiceError
from feedline.protos.dispatcher_pb2 import Crash, ExecutorInfo, WorkerReport
from feedline.transport import addresses, channels
from feedline.transport.credentials import Key
from feedline.worker import folders, packages
from feedline.worker.breadcrumb import LOADING
from feedline.worker.process import ExecutorProcess
from feedline.worker.settings import DRAIN_SECONDS, Settings

_log = logging.getLogger("feedline.worker")
_REPORTED_CRASHES = 256
_RETRY_SECONDS = 0.1
_COMPLAINT_SECONDS = 30
_FAILED_STARTS = 5
_LOAD_CRASHES = 3
_FROZEN_SECONDS = 5


class Supervisor:
    def __init__(self, settings: Settings, key: Key) -> None:
        self._settings = settings
        self._key = key
        self._id = uuid.uuid4().hex[:12]
        self._processes: set[ExecutorProcess] = set()
        self._serving: dict[ExecutorProcess, str] = {}
        self._crashes: deque[Crash] = deque(maxlen=_REPORTED_CRASHES)
        self._load_crashes = Counter[str]()
        self._packages: dict[str, str] = {}
        self._changed = asyncio.Event()
        self._child_ended = asyncio.Event()
        self._draining = asyncio.Event()
        self.joined = False

    async def run(self) -> None:
        """Until it is cancelled, or has drained."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._on_child)
        keepers = [asyncio.create_task(self._keep()) for _ in range(self._settings.processes)]
        attending = asyncio.create_task(self._attend())
        draining = asyncio.create_task(self._draining.wait())
        tasks: list[asyncio.Task[Any]] = [draining, attending, *keepers]
        try:
            folders.sweep()
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            _log.info("Draining")
            attending.cancel()
            for process in self._processes:
                process.terminate()
            await asyncio.wait(keepers, timeout=DRAIN_SECONDS + 1)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            folders.sweep()

    def drain(self) -> None:
        """Makes `run` return once the executors have answered the reads that they have."""
        self._draining.set()

    def busy_at(self) -> float:
        """No consumer could come to an executor that is still starting."""
        if len(self._serving) < self._settings.processes:
            return math.inf
        return max(process.breadcrumb.busy_at() for process in self._serving)

    def _on_child(self) -> None:
        self._child_ended.set()
        self._child_ended = asyncio.Event()

    async def _keep(self) -> None:
        """Runs one executor after another."""
        failed_starts = 0
        while not self._draining.is_set():
            process, frozen, address = ExecutorProcess(self._settings), False, None
            self._processes.add(process)
            try:
                if address := await process.address():
                    self._serving[process] = address
                    self._changed.set()
                    frozen = await self._watch(process, address)
            finally:
                self._processes.remove(process)
                self._serving.pop(process, None)
                job, call = process.reap()
            self._note_death(process, job, 0 if frozen else call)
            self._changed.set()
            if not self._draining.is_set():
                why = "froze" if frozen else f"ended with code {process.exit_code()}"
                _log.warning("Executor %d %s; starting another", process.pid, why)
                folders.sweep()
            failed_starts = 0 if address else failed_starts + 1
            if failed_starts == _FAILED_STARTS:
                raise ServiceError("Executors keep dying as they start. The log above says why.")

    def _note_death(self, process: ExecutorProcess, job: str, call: int) -> None:
        if call != LOADING:
            # Loading crashes every executor or none. Unrelated deaths must not add up over a month.
            self._load_crashes.clear()
            if call:
                self._crashes.append(Crash(executor=process.id, job=job, call=call))
            return
        self._load_crashes[job] += 1
        if self._load_crashes[job] == _LOAD_CRASHES:
            unloadable = [*self._settings.unloadable, job][-_REPORTED_CRASHES:]
            self._settings = dataclasses.replace(self._settings, unloadable=unloadable)

    async def _watch(self, process: ExecutorProcess, address: str) -> bool:
        """Waits until the executor ends or freezes, and returns whether it froze."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._settings.host, self._settings.host)
        async with channels.connect(
            addresses.join(host, addresses.split(address)[1]), self._key
        ) as channel:
            silence = asyncio.create_task(_until_silent(channel))
            silence.add_done_callback(lambda _: self._on_child())
            try:
                while process.exit_code() is None and not silence.done():
                    await self._child_ended.wait()
            finally:
                silence.cancel()
        return process.exit_code() is None

    def _report(self) -> WorkerReport:
        host = addresses.this_host()
        return WorkerReport(
            id=self._id,
            host=host,
            pid=os.getpid(),
            python=platform.python_version(),
            tags=self._settings.tags,
            executors=[
                ExecutorInfo(id=process.id, address=address, pid=process.pid, host=host)
                for process, address in self._serving.items()
            ],
            crashes=self._crashes,
            packages=self._packages,
        )

    async def _attend(self) -> None:
        self._packages = packages.installed()  # While the executors start.
        # Joining with all executors at once spares running jobs a round of moves for each.
        while len(self._serving) < self._settings.processes:
            self._changed.clear()
            await self._changed.wait()
        address, complain_at = self._settings.dispatcher, time.monotonic() + 1
        async with channels.connect_to_dispatcher(address, self._key) as channel:
            while True:
                try:
                    await self._stay(channels.dispatcher_stub(channel).Attend())
                except grpc.aio.AioRpcError as error:
                    if hopeless := channels.hopeless(error, address, self._key):
                        raise hopeless from None
                    if time.monotonic() > complain_at:
                        complain_at = time.monotonic() + _COMPLAINT_SECONDS
                        _log.warning(
                            "Waiting for the dispatcher at %s: %s", address, channels.brief(error)
                        )
                await asyncio.sleep(_RETRY_SECONDS)

    async def _stay(self, call: Any) -> None:
        async def write() -> None:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                while True:
                    self._changed.clear()
                    await call.write(self._report())
                    await self._changed.wait()

        writing = asyncio.create_task(write())
        try:
            if await call.read() is not grpc.aio.EOF:
                self.joined = True
                count, dispatcher = len(self._serving), self._settings.dispatcher
                _log.info(
                    "Worker %s ready with %d executors, joined %s", self._id, count, dispatcher
                )
                while await call.read() is not grpc.aio.EOF:
                    pass
        finally:
            self.joined = False
            writing.cancel()
            call.cancel()


async def _until_silent(channel: grpc.aio.Channel) -> None:
    """The channel's pings drop a frozen executor's connection, and it cannot make a new one."""
    misses = 0
    while misses < 2:  # The first may be this process's own doing, if it was frozen as well.
        try:
            async with asyncio.timeout(_FROZEN_SECONDS / 2):
                await channel.channel_ready()
        except TimeoutError:
            misses += 1
            continue
        misses = 0
        await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
