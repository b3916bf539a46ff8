"""Reads one epoch for one consumer, a segment of steps at a time and well ahead of it."""

import time
from collections import deque

import numpy as np

from feedline.client.book import Book
from feedline.client.pieces import Piece, Pieces, Supply
from feedline.client.segment import Part, Segment
from feedline.client.shares import Share, Steps
from feedline.client.statistics import Counts
from feedline.pipeline.chunk import Positions, as_array

_GLANCE_SECONDS = 0.5


class Reader:
    def __init__(self, supply: Supply, epoch: int, book: Book, steps: Steps, share: Share) -> None:
        self.epoch = epoch
        self.book = book
        self._supply = supply
        self._steps = steps
        self.share = share
        self._pieces = Pieces(supply, epoch, book)
        self._planned: deque[Segment] = deque()
        self._unplanned: deque[range] = deque()
        self._ahead = 0  # Steps in the planned segments.
        self._position = steps.origin
        self._glanced = time.monotonic()
        self._exhausted = False

    def _sizes(self) -> tuple[int, int]:
        service, flow = self._supply.service, self._supply.flow
        tasks, ranks = service.executors if service.stripes else None, 1
        if not self.book.indexed:
            tasks, ranks = self.book.order.live(self._position), self._steps.count
        block, total = self.book.layout.block_length, self.book.total
        steps = total // self._steps.count if total and self.book.indexed else None
        segment, ahead = flow.sizes(service.executors, tasks, ranks, block, steps)
        limit = self.share.limit(ahead, service.executors, tasks or 1)
        if limit < ahead:
            spread = 1 if tasks else service.executors
            segment = max(1, min(segment, limit // (2 * spread)))
        return segment, limit

    def spare(self) -> int:
        """How many steps of the next epoch may be read now."""
        if self._exhausted:
            return self._sizes()[1] - self._ahead
        if self.book.indexed or not self.book.winding_down:
            return 0
        # The planned segments may reach far beyond the end of the closing lane.
        known = sum(lane.length or 0 for lane in self.book.lanes)
        ahead, left = self._sizes()[1], (known - self._position) // self._steps.count
        return min(ahead // 2, ahead - left)

    def top_up(self, most: int | None = None) -> None:
        self._pieces.take_in_arrived()
        if self._pieces.stale:
            self._unplanned.extendleft(segment.span for segment in reversed(self._planned))
            self._planned.clear()
            self._ahead, self._pieces.stale = 0, False
        size, ahead = self._sizes()
        ahead = ahead if most is None else min(ahead, most)
        while self._ahead + size <= ahead or (ahead > 0 and not self._planned):
            if not self._unplanned:
                steps = max(1, (ahead - self._ahead) // size) * size
                self._unplanned += self.share.more(steps, self.book.total, urgent=not self._planned)
                if not self._unplanned:
                    self._exhausted = True
                    break
            span = self._steps.clip(self._unplanned.popleft(), self.book.total)
            cut = size * self._steps.count
            if len(span) > cut:
                self._unplanned.appendleft(span[cut:])
            if span:
                self._plan(span[:cut])
        self._pieces.send()

    def _plan(self, span: range) -> None:
        mine, pad = self._steps.mine(span)
        positions: Positions = mine if pad is None else np.append(as_array(mine), pad)
        segment = Segment(span, len(positions), pad is not None)
        if len(self.book.lanes) == 1:
            pieces = self._pieces.cover(0, positions, span.start, span.stop)
            segment.parts = [Part(positions, range(len(positions)), pieces)]
        else:
            self._plan_lanes(segment, positions)
        self._planned.append(segment)
        self._ahead += -(-len(span) // self._steps.count)

    def _plan_lanes(self, segment: Segment, positions: Positions) -> None:
        order = self.book.order
        firsts, untils = order.counts(segment.span.start), order.counts(segment.span.stop)
        glance = self.book.endless and time.monotonic() > self._glanced + _GLANCE_SECONDS
        for lane, (wanted, places) in enumerate(order.split(positions)):
            # A queue's consumer has not seen the spans before this one, so any lane may be unsure.
            if len(wanted) or self.book.unsure(lane, untils[lane]):
                pieces = self._pieces.cover(lane, wanted, firsts[lane], untils[lane])
                segment.parts.append(Part(wanted, places, pieces))
            elif glance and self._steps.count > 1:
                self._pieces.glance(lane, firsts[lane])
        if glance:
            self._glanced = time.monotonic()

    def next(self) -> Segment | None:
        """The next segment whose replies have all come, or None at the end."""
        while True:
            if not self._planned or self._pieces.stale:
                self.top_up()
            if not self._planned:
                return None
            segment = self._planned[0]
            self._await([piece for part in segment.parts for piece in part.pieces])
            if not self._pieces.stale:
                break
        self._planned.popleft()
        self._ahead -= -(-len(segment.span) // self._steps.count)
        self._position = segment.span.stop
        self.share.handed(segment.span)
        segment.saved = self.book.saved(segment.span)
        one = len(self.book.lanes) == 1
        self._pieces.forget([self._position] if one else self.book.order.counts(self._position))
        return segment

    def _await(self, pieces: list[Piece]) -> None:
        waits = any(piece.ticket and not piece.ticket.future.done() for piece in pieces)
        for piece in pieces:
            self._pieces.take_in(piece)
        self._supply.flow.handed(waited=waits)
        if waits:
            idle = self._pieces.outstanding() < self._supply.service.executors
            if idle and len(self._planned) > 2 and not self._exhausted:
                self._supply.flow.starved()

    def take_counts(self) -> Counts:
        counts, self._pieces.counts = self._pieces.counts, Counts()
        return counts

    def close(self) -> None:
        self._pieces.cancel()
        self.share.close()
        self._planned.clear()
        self._unplanned.clear()
