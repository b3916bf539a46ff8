"""The jobs and pipelines that an executor holds, and for how long."""

import asyncio
import contextlib
import functools
import gc
import weakref
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
import xxhash

from feedline.pipeline.context import Runtime
from feedline.pipeline.errors import ServiceError
from feedline.pipeline.planner import Layout
from feedline.protos.dispatcher_pb2 import DatasetName
from feedline.protos.executor_pb2 import Open
from feedline.transport import columns
from feedline.transport.limits import MAX_LANES
from feedline.worker import pipelines
from feedline.worker.breadcrumb import LOADING, Breadcrumb
from feedline.worker.compute import Compute
from feedline.worker.job import Job
from feedline.worker.pipelines import Pipeline
from feedline.worker.window import Cache

_LINGER_SECONDS = 5.0
"""After its last consumer: the next may be a moment away, or the same one reconnecting."""
_COLLECT_SECONDS = 5.0
_RETRY_SECONDS = 0.2


@dataclass
class Held:
    """A job, its pipeline, and the epochs that each of its consumers is reading."""

    pipeline: Pipeline
    job: Job
    readers: dict[object, frozenset[int]] = field(default_factory=dict)
    shared: bool = False
    release: asyncio.TimerHandle | None = None


class Library:
    """Used on the event loop. Whatever touches user code goes to the compute thread."""

    def __init__(
        self, name: str, dispatcher: Any, compute: Compute, cache: Cache, breadcrumb: Breadcrumb
    ) -> None:
        self.jobs: dict[str, Held] = {}
        self._name = name
        self._dispatcher = dispatcher
        self._compute = compute
        self._cache = cache
        self._breadcrumb = breadcrumb
        self._pipelines: weakref.WeakValueDictionary[str, Pipeline] = weakref.WeakValueDictionary()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._collected_at = 0.0
        self._consumers = 0

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        """Tells the supervisor of a consumer, also while its pipeline loads."""
        self._consumers += 1
        self._breadcrumb.note_consumers(True)
        try:
            yield
        finally:
            self._consumers -= 1
            self._breadcrumb.note_consumers(self._consumers > 0)

    @contextlib.asynccontextmanager
    async def borrow(self, request: Open, reader: object) -> AsyncIterator[Held]:
        with self._counted():
            async with self._locks.setdefault(request.digest, asyncio.Lock()):
                held = self.jobs.get(request.job) or await self._open(request)
            if held.release is not None:
                held.release.cancel()
            self.jobs[request.job], held.readers[reader] = held, frozenset()
            try:
                yield held
            finally:
                readers = held.readers = {k: v for k, v in held.readers.items() if k is not reader}
                if not readers:
                    later = asyncio.get_running_loop().call_later
                    held.release = later(_LINGER_SECONDS, self._release, request.job)
                    if not held.shared:
                        self._compute.submit(held.job.close)

    def _release(self, job: str) -> None:
        self._compute.submit(self.jobs.pop(job).job.close)
        # Modules, nodes and ended calls form cycles that Python's own collector is slow to reach.
        loop = asyncio.get_running_loop()
        if self._collected_at < loop.time():
            self._collected_at = loop.time() + _COLLECT_SECONDS
            loop.call_later(_COLLECT_SECONDS, self._compute.submit, gc.collect)

    async def _open(self, request: Open) -> Held:
        if not (0 < request.lanes <= MAX_LANES and request.block_length):
            raise ServiceError(f"A job has 1 to {MAX_LANES} lanes, and blocks of 1 or more.")
        pipeline = self._pipelines.get(request.digest)
        if pipeline is None:
            load = functools.partial(self._load, request.job, await self._fetch(request))
            pipeline = self._pipelines[request.digest] = await self._compute.submit(load)
        layout = Layout(request.lanes, request.block_length, request.sharded)
        runtime = Runtime(managed=True, drawing=pipeline.drawing, stacks_later=columns.stack_later)
        return Held(pipeline, Job(pipeline.op, layout, self._cache, runtime))

    def _load(self, job: str, data: bytes) -> Pipeline:
        self._breadcrumb.drop(job, LOADING)
        try:
            return pipelines.load(data, self._name)
        finally:
            self._breadcrumb.drop(job, 0)

    async def _fetch(self, request: Open) -> bytes:
        """Goes on until the consumer gives up: a restarted dispatcher gets the dataset again."""
        while True:
            with contextlib.suppress(grpc.aio.AioRpcError):
                call = self._dispatcher.Fetch(DatasetName(id=request.dataset), wait_for_ready=True)
                data = b"".join([part.data async for part in call])
                if xxhash.xxh3_128_hexdigest(data) == request.digest:
                    return data
            await asyncio.sleep(_RETRY_SECONDS)
