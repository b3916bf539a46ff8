"""One job on one executor: its tasks, and how a read reaches the right one."""

import functools
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

from feedline.pipeline import cursor as cursors
from feedline.pipeline.calls import Redo
from feedline.pipeline.context import Context, Entry, Leftovers, Run, Runtime
from feedline.pipeline.op import Op
from feedline.pipeline.planner import Layout, lane_op
from feedline.protos.executor_pb2 import Read
from feedline.transport.executor_rpc import from_message
from feedline.worker.ledger import Ledger
from feedline.worker.meter import Meter
from feedline.worker.tasks import Answer, IndexedTask, LaneTask, Task
from feedline.worker.window import Cache

Entries = dict[str, list[Entry]]
"""The elements that one lane left over, by op and repetition."""

_KEPT_EPOCHS = 16


class Job:
    def __init__(self, op: Op, layout: Layout, cache: Cache, runtime: Runtime) -> None:
        self.runtime = runtime
        self.layout = layout
        self.indexed = layout.indexed(op)
        self._op = op if self.indexed else lane_op(op, layout)
        self._cache = cache
        self._epochs: OrderedDict[int, dict[int, Task]] = OrderedDict()
        self._received: dict[int, list[Leftovers]] = {}
        self._live: Collection[int] = ()
        self._meter = Meter()
        self._ledger = Ledger(self._op, runtime)

    def read(
        self, read: Read, deadline: float, fetched: Mapping[int, Entries] | None = None
    ) -> Answer | None:
        """`fetched` has the leftovers of lanes on other executors, where those could be had."""
        positions, task = from_message(read.positions), self._task(read)
        if self.awaits_leftovers(read):
            self._received[read.epoch] = self._receive(read, fetched or {})
        began = time.perf_counter()
        while True:
            try:
                answer = task.read(read, positions, deadline)
                break
            except BaseException as error:
                if self.indexed:
                    task.rest()
                if not isinstance(error, Redo):
                    raise
        seconds = time.perf_counter() - began
        self._ledger.sending.seconds += seconds
        if answer is not None:
            if read.lane < self.layout.lanes:
                self._meter.add(seconds, answer.computed)
            reply = answer.reply
            reply.count = len(answer.elements)
            reply.cost, reply.steady_cost = self._meter.recent, self._meter.steady
            self._ledger.settle(reply)
        return answer

    def _task(self, read: Read) -> Task:
        if read.lane > self.layout.lanes:
            raise ValueError(f"The job has no lane {read.lane}.")
        tasks = self._epochs.setdefault(read.epoch, {})
        self._epochs.move_to_end(read.epoch)
        if read.lane not in tasks:
            opener = functools.partial(self._context, read.epoch, read.lane)
            tasks[read.lane] = (IndexedTask if self.indexed else LaneTask)(self._cache, opener)
        return tasks[read.lane]

    def _context(self, epoch: int, lane: int) -> Context:
        run = Run(self._op, self.runtime, received=self._received.get(epoch, ()))
        context = Context.of(run, epoch)
        return context._replace(lane=lane, lanes=self.layout.lanes, tally=self._ledger.sending)

    def awaits_leftovers(self, read: Read) -> bool:
        closing = read.lane == self.layout.lanes and not read.glance
        return closing and read.epoch not in self._received

    def _receive(self, read: Read, fetched: Mapping[int, Entries]) -> list[Leftovers]:
        if len(read.ends) != self.layout.lanes:
            raise ValueError("A read of the closing lane needs the end of every other lane.")
        received = []
        for lane, end in enumerate(read.ends):
            point = cursors.unpack(end.restart_point.packed)
            entries = self.leftovers(read.epoch, lane, point[1]) or fetched.get(lane, {})
            received.append(cursors.leftovers_in(point))
            for key, leftover in received[-1].items():
                leftover.entries = entries.get(key)
        return received

    def leftovers(self, epoch: int, lane: int, digest: int) -> Entries:
        """What a lane that ended here, with that digest, still has in memory."""
        task: Any = self._epochs.get(epoch, {}).get(lane)
        if not isinstance(task, LaneTask) or task.final_digest != digest:
            return {}
        return {
            key: left.entries for key, left in task.leftovers.items() if left.entries is not None
        }

    def retire(self, live: Collection[int]) -> None:
        """Lets go of the epochs that no consumer is reading."""
        if live == self._live:
            return
        self._live = live
        idle = [epoch for epoch in self._epochs if epoch not in live]
        for epoch in idle:
            self._received.pop(epoch, None)
            for task in self._epochs[epoch].values():
                task.rest()
        self._drop(idle[:-_KEPT_EPOCHS])

    def close(self) -> None:
        self._drop(list(self._epochs))
        self._received.clear()

    def _drop(self, epochs: list[int]) -> None:
        windows = {task.window for epoch in epochs for task in self._epochs.pop(epoch).values()}
        if any(window.chunks for window in windows):
            self._cache.discard(windows)
