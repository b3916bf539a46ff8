"""A service that runs a cluster's plan in the calling thread, for a debugger."""

import math
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from feedline.client.options import Options
from feedline.client.service import Delivery, Reporter, Service, Ticket
from feedline.dispatcher import claims, records
from feedline.pipeline import global_random, trees
from feedline.pipeline.context import Runtime
from feedline.pipeline.op import Op
from feedline.pipeline.planner import Layout
from feedline.pipeline.rows import as_list
from feedline.protos.dispatcher_pb2 import ClaimRequest, PassReport, Span
from feedline.worker.job import Job
from feedline.worker.window import DEFAULT_CACHE_BYTES, Cache

T = TypeVar("T")


class _Queues(dict[int, records.Queue]):
    """Shared by this process's inline loaders of one job name, for as long as one is open."""


_queues: "weakref.WeakValueDictionary[str | None, _Queues]" = weakref.WeakValueDictionary()


class Inline(Service):
    def __init__(self, op: Op, options: Options) -> None:
        self._op = op
        self._queues = _queues.setdefault(options.job_name, _Queues())
        self._consumer = records.Consumer("", "", 0, 1, "", "", "", [], local_only=False)
        self._tickets: dict[Future[Any], Ticket] = {}

    def join(self, layout: Layout, reporter: Reporter) -> tuple[int, PassReport | None]:
        layout = Layout(layout.lanes or 1, layout.block_length, layout.sharded)
        self._job = Job(self._op, layout, Cache(DEFAULT_CACHE_BYTES), Runtime(managed=True))
        return layout.lanes, None

    def submit(self, tickets: list[Ticket]) -> None:
        self._tickets = {f: ticket for f, ticket in self._tickets.items() if not f.cancelled()}
        self._tickets.update((ticket.future, ticket) for ticket in tickets)

    def wait(self, future: Future[T]) -> T:
        """Nothing is computed before it is needed, but a lane's reads keep their order."""
        if not future.done():
            wanted = self._tickets[future].read
            for ticket in list(self._tickets.values()):
                same = (ticket.read.epoch, ticket.read.lane) == (wanted.epoch, wanted.lane)
                if (same or ticket.read.glance) and not (future.done() or ticket.future.done()):
                    ticket.future.set_result(self._answer(ticket))
                    del self._tickets[ticket.future]
        return future.result()

    def _answer(self, ticket: Ticket) -> Delivery:
        self._job.retire({ticket.read.epoch, *ticket.read.live_epochs})
        with global_random.preserved():
            answer = self._job.read(ticket.read, math.inf)
        assert answer is not None
        elements = as_list(answer.elements)
        answer.reply.nbytes = trees.total_nbytes(elements)
        # What the window keeps must not change when the user writes into an element.
        elements = trees.copies(elements) if ticket.read.keep else elements
        return Delivery(answer.reply, lambda: elements)

    def claim(self, request: ClaimRequest) -> Future[Sequence[Span]]:
        queue = self._queues.setdefault(request.epoch, records.Queue("", "", request.epoch))
        claims.claim(queue, self._consumer, request)
        future: Future[Sequence[Span]] = Future()
        future.set_result([Span(start=start, stop=stop) for start, stop in self._consumer.granted])
        return future

    def close(self) -> None:
        self._queues = _Queues()
        self._tickets.clear()
        if hasattr(self, "_job"):
            self._job.close()
