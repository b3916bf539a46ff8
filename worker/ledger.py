"""What an executor has done for a job and not yet told any consumer."""

from feedline.pipeline import timing
from feedline.pipeline.context import Runtime
from feedline.pipeline.op import Op
from feedline.protos.executor_pb2 import Reply
from feedline.protos.usage_pb2 import Outline


class Ledger:
    def __init__(self, op: Op, runtime: Runtime) -> None:
        outline = timing.Outline(op)
        self.sending = timing.Tally()
        """All of a read's time that is in no op."""
        self._tallies = [*(timing.Tally() for _ in outline.names), self.sending]
        runtime.tallies = {op: self._tallies[row] for op, row in outline.rows.items()}
        self._outline = Outline()
        for name, inputs in zip(outline.names, outline.inputs):
            self._outline.rows.add(name=name, inputs=inputs)
        self._outline.rows.add(name="(sending)", inputs=[len(outline.names) - 1])
        self._runtime = runtime
        self._dropped = 0

    def settle(self, reply: Reply) -> None:
        self.sending.elements = reply.count
        reply.work.outline.CopyFrom(self._outline)
        reply.work.elements.extend([tally.elements for tally in self._tallies])
        reply.work.seconds.extend([tally.seconds for tally in self._tallies])
        for tally in self._tallies:
            tally.elements, tally.seconds = 0, 0.0
        reply.dropped, self._dropped = self._runtime.dropped - self._dropped, self._runtime.dropped
