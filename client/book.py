"""What a consumer knows of one epoch's lanes: their lengths, restart points and digests."""

import bisect
from dataclasses import dataclass, field

from feedline.pipeline.errors import DivergenceError
from feedline.pipeline.op import Json
from feedline.pipeline.order import Order
from feedline.pipeline.planner import Layout, Plan
from feedline.protos.executor_pb2 import LaneEnd, Read, Reply, RestartPoint


@dataclass
class Lane:
    reached: int = 0
    length: int | None = None
    end: str = ""
    """The restart point at its end, from which its leftovers can be rebuilt."""
    address: str = ""
    points: list[tuple[int, str]] = field(default_factory=list)
    digests: dict[int, int] = field(default_factory=dict)
    asked: list[int] = field(default_factory=list)
    """The positions whose digests are known or on their way. Each read links up with one."""
    witness: int = 0
    """The position of a digest from a loaded state, until a replay has matched it."""

    def point_before(self, position: int) -> tuple[int, str]:
        index = bisect.bisect_right(self.points, position, key=lambda point: point[0])
        return self.points[index - 1] if index else (0, "")

    def saved(self, start: int, stop: int) -> Json:
        """For a state between two counts of this lane. Forgets what lies before `start`."""
        while len(self.points) > 1 and self.points[1][0] <= start:
            del self.points[0]
        while len(self.asked) > 1 and self.asked[1] <= start:
            self.digests.pop(self.asked.pop(0), None)
        later = [position for position in self.digests if position >= stop]
        witness = min(later) if later else max(self.digests, default=0)
        return [
            *self.point_before(start),
            witness,
            self.digests.get(witness, 0),
            self.length,
            self.end,
        ]


class Book:
    def __init__(self, plan: Plan, layout: Layout, saved: Json = None) -> None:
        self.layout = layout
        self.indexed = layout.indexed(plan)
        self._closing = layout.closing(plan)
        self._limit = plan.limit if layout.sharded else None
        self.endless = plan.endless or self._limit is not None
        self.lanes = [Lane() for _ in range(layout.lanes + self._closing)]
        if self.indexed:
            self.lanes[0].length = plan.length
        for lane, (start, packed, witness, digest, length, end) in zip(self.lanes, saved or ()):
            lane.points, lane.length, lane.end = [(start, packed)], length, end
            if witness:
                lane.digests, lane.asked, lane.witness = {witness: digest}, [witness], witness
        self._reorder()

    def _reorder(self) -> None:
        lengths = {i: lane.length for i, lane in enumerate(self.lanes) if lane.length is not None}
        self.order = Order(self.layout.lanes, self.layout.block_length, self._closing, lengths)
        totals = [total for total in (self.order.total, self._limit) if total is not None]
        self.total = min(totals, default=None)
        self.winding_down = all(lane in lengths for lane in range(self.layout.lanes))

    def unsure(self, lane: int, count: int) -> bool:
        """Whether the lane may yet turn out shorter than `count`."""
        known = self.lanes[lane]
        return not self.endless and known.length is None and known.reached < count

    def link_up(self, read: Read, first: int) -> None:
        """Says from where a replay may start, and which digests would show that it diverged."""
        lane = self.lanes[read.lane]
        start, packed = lane.point_before(first)
        index = bisect.bisect_right(lane.asked, first)
        read.since = max(start, lane.asked[index - 1] if index else 0)
        read.restart_point.position, read.restart_point.packed = start, packed
        read.witness = lane.witness
        if read.until not in lane.asked:
            bisect.insort(lane.asked, read.until)
        if read.lane == self.layout.lanes:
            read.ends.extend(
                LaneEnd(address=each.address, restart_point=RestartPoint(packed=each.end))
                for each in self.lanes[:-1]
            )

    def absorb(self, number: int, reply: Reply, address: str) -> bool:
        """Returns whether the order has changed."""
        lane = self.lanes[number]
        for position, digest in reply.digests.items():
            if lane.digests.get(position, digest) != digest:
                raise DivergenceError
            if position in lane.asked:
                lane.digests[position] = digest
        if reply.reached >= lane.witness:
            lane.witness = 0
        if reply.restart_point.packed:
            point = (reply.restart_point.position, reply.restart_point.packed)
            if lane.point_before(point[0])[0] != point[0]:
                bisect.insort(lane.points, point)
        lane.reached = max(lane.reached, reply.reached, lane.witness)
        news = reply.HasField("length") and lane.length is None
        if reply.HasField("length"):
            if not news and lane.length != reply.length:
                raise DivergenceError
            lane.length, lane.end, lane.address = reply.length, reply.end.packed, address
        if lane.length is not None and lane.reached > lane.length:
            raise DivergenceError
        if news:
            self._reorder()
        return news

    def saved(self, span: range) -> Json:
        """What a state needs to resume anywhere in `span`."""
        if self.indexed:
            return None
        counts = zip(self.lanes, self.order.counts(span.start), self.order.counts(span.stop))
        return [lane.saved(start, stop) for lane, start, stop in counts]
