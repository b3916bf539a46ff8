"""A loader's membership of a job, which lasts across its passes."""

import json
import os
import weakref
from collections.abc import Callable
from dataclasses import astuple

from feedline.client.book import Book
from feedline.client.flow import Flow
from feedline.client.history import History, PassRecord
from feedline.client.options import Options
from feedline.client.pieces import Supply
from feedline.client.reader import Reader
from feedline.client.segment import Segment
from feedline.client.service import Service
from feedline.client.shares import QueueShare, RankShare, Steps
from feedline.pipeline.errors import ServiceError, StateError
from feedline.pipeline.op import Json
from feedline.pipeline.passes import CLOSED
from feedline.pipeline.planner import Layout, Plan
from feedline.pipeline.state import State
from feedline.protos.dispatcher_pb2 import PassReport


class Subscription:
    def __init__(self, plan: Plan, options: Options, connect: Callable[[], Service]) -> None:
        self.plan = plan
        self.options = options
        self.layout = options.layout(plan)
        self.indexed = self.layout.indexed(plan)
        self.history = History()
        self.flow = Flow(options)
        self.supply: Supply | None = None
        self.closed = False
        self._connect = connect
        self._live: PassReport | None = None
        self._readers: list[Reader] = []
        self._next: Reader | None = None
        self._pid: int | None = None
        self._leave: Callable[[], object] = lambda: None
        options.check_last_step(plan.endless, self.total)

    @property
    def total(self) -> int | None:
        """The job's number of elements in an epoch, if that is known beforehand."""
        copies = 1 if self.layout.sharded else self.layout.lanes
        return None if self.plan.length is None or not copies else self.plan.length * copies

    def steps(self, origin: int) -> Steps:
        return Steps(origin, self.options.index, self.options.count, self.options.last_step)

    def joined(self) -> Supply:
        if self.closed:
            raise ValueError(CLOSED)
        self.check_process()
        if self.supply is None:
            service = self._connect()
            try:
                lanes, self._live = service.join(self.layout, self.history.report)
            except BaseException:
                service.close()
                raise
            self.layout = Layout(lanes, self.layout.block_length, self.layout.sharded)
            keep = self.options.job_name is not None or self.options.count > 1
            self.supply, self._pid = (
                Supply(service, self.flow, keep, [], self.history.statistics.starving),
                os.getpid(),
            )
            self._leave = weakref.finalize(self, _leave, service, self._readers, self._pid)
        return self.supply

    def check_process(self) -> None:
        if self._pid not in (None, os.getpid()):
            raise ServiceError(
                "This loader was started in another process, and does not survive a fork. Make a "
                "loader in each process; it needs no DataLoader round it."
            )

    def live_epoch(self) -> int:
        self.joined()
        return self._live.epoch if self._live else 0

    def origin(self, epoch: int, start: State) -> int:
        """Where a pass begins: at its state, or where the others are if this trainer is new."""
        self.joined()
        live, self._live = self._live, None
        if self.options.start == "live" and live and live.epoch == epoch and not start.detail:
            return start.position or live.position
        return start.position

    def detail(self, lanes: Json = None) -> Json:
        if self.indexed or not self.layout.lanes:
            return None
        return {"layout": astuple(self.layout), "lanes": lanes}

    def adopt(self, state: State) -> None:
        detail = json.loads(state.detail or "null") or {}
        inside = state.position and not state.finished
        if self.options.mode == "queue" and inside:
            raise StateError("A first-come queue cannot resume inside an epoch. Read it as ranks.")
        if inside and not self.indexed and "layout" not in detail:
            raise StateError(
                "The state is from a run in one process, and a loader's lanes give another order. "
                "Load it into the dataset, or start the epoch again with set_epoch."
            )
        if "layout" in detail:
            self.adopt_layout(Layout(*detail["layout"]))
        if inside and self.total is not None:
            self.options.check_last_step(False, max(self.total - state.position, 0))

    def adopt_layout(self, layout: Layout) -> None:
        """The order of all later epochs must stay what it would have been."""
        options = self.options
        if layout == self.layout:
            return
        given = (
            ("processing_mode", options.processing_mode, "dynamic" if layout.sharded else "off"),
            ("lanes", options.lanes and self.layout.lanes, layout.lanes),
            ("block_length", options.block_length, layout.block_length),
        )
        for name, ours, saved in given:
            if ours not in (None, saved):
                raise StateError(
                    f"The state was saved with {name}={saved!r}, and this loader has {ours!r}, "
                    "which gives another order."
                )
        self._leave()
        self.layout, self.supply, self._next = layout, None, None

    def begin(self, record: PassRecord) -> None:
        self.history.add(record)
        self.joined().service.check_ranks(ask=True)

    def reader(
        self, epoch: int, steps: Steps, start: int, saved: Json, delivered: Callable[[], int]
    ) -> Reader:
        supply, ready, self._next = self.joined(), self._next, None
        if ready and (ready.epoch, steps.origin, start, saved) == (epoch, 0, 0, None):
            return ready
        if ready:
            self.release(ready)
        queue = self.options.mode == "queue"
        for earlier in [each for each in self._readers if queue and each.epoch == epoch]:
            self.release(earlier)
        share = QueueShare(supply.service, epoch, delivered) if queue else RankShare(steps, start)
        reader = Reader(supply, epoch, Book(self.plan, self.layout, saved), steps, share)
        self._readers.append(reader)
        supply.live_epochs[:] = [each.epoch for each in self._readers]
        return reader

    def read(self, reader: Reader) -> Segment | None:
        self.joined().service.check_ranks(ask=False)
        if reader not in self._readers:
            raise ValueError("This pass was ended by set_epoch or load_state_dict.")
        try:
            with reader.share.reading():
                if segment := reader.next():
                    self._read_ahead(reader)
            # Only now, so that what is read ahead of an epoch does not count before it begins.
            self.history.count(reader.take_counts())
        except Exception:
            if self.closed:  # By another thread, in the middle of this.
                raise ValueError(CLOSED) from None
            raise
        return segment

    def _read_ahead(self, reader: Reader) -> None:
        reader.top_up()
        if self.options.mode == "ranks" and (spare := reader.spare()) > 0:
            self._next = self.reader(reader.epoch + 1, self.steps(0), 0, None, lambda: 0)
            self._next.top_up(spare)

    def release(self, reader: Reader) -> None:
        if self._pid == os.getpid() and reader in self._readers:
            self._readers.remove(reader)
            reader.close()

    def close(self) -> None:
        self.closed, self._next = True, None
        self._leave()


def _leave(service: Service, readers: list[Reader], pid: int) -> None:
    if os.getpid() == pid:
        while readers:
            readers.pop().close()
        service.close()
