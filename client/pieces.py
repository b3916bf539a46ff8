"""The reads of one epoch that are outstanding or not used up, and how to make new ones."""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline.client.book import Book
from feedline.client.flow import Flow
from feedline.client.service import Delivery, Service, Ticket
from feedline.client.statistics import Counts
from feedline.pipeline.chunk import Positions, as_array, compact, end_of, split_at
from feedline.pipeline.errors import DivergenceError, ServiceError
from feedline.pipeline.timing import Stopwatch
from feedline.protos.executor_pb2 import Read
from feedline.transport.codec import Decoded
from feedline.transport.executor_rpc import to_message


@dataclass(eq=False)
class Piece:
    lane: int
    positions: Positions
    until: int
    ticket: Ticket | None
    """None once the reply has been taken in."""
    delivery: Delivery | None = None
    _elements: Decoded | None = None

    def elements(self) -> Decoded:
        if self._elements is None:
            self._elements = self.delivery.open() if self.delivery else []
            self.delivery = None
        return self._elements


@dataclass
class Supply:
    """What the readers of one loader have in common."""

    service: Service
    flow: Flow
    keep: bool
    """Whether executors should keep what a lane produces, for other ranks."""
    live_epochs: list[int]
    starving: Stopwatch


class Pieces:
    """When a lane's end shifts the order, what was asked for under the old order is used still."""

    def __init__(self, supply: Supply, epoch: int, book: Book) -> None:
        self.counts = Counts()
        self.stale = False
        """Whether a reply has shown that what was planned will not come out as planned."""
        self._supply = supply
        self._epoch = epoch
        self._book = book
        self._lanes: defaultdict[int, deque[Piece]] = defaultdict(deque)
        self._highest: defaultdict[int, int] = defaultdict(int)
        self._outstanding: dict[int, Piece] = {}
        """By their ids, until the trainer's thread has seen them in `_arrived`."""
        self._arrived: deque[int] = deque()
        self._unsent: list[Ticket] = []

    def cover(self, lane: int, positions: Positions, first: int, until: int) -> list[Piece]:
        """Pieces that hold `positions`, which follow `first`, and show if `until` is reached."""
        used, unsure = [], self._book.unsure(lane, until)
        lowest = int(positions[0]) if len(positions) else until - 1
        for piece in self._lanes[lane] if lowest < self._highest[lane] else ():
            rest = _without(positions, piece.positions)
            if len(rest) < len(positions) or (unsure and piece.until >= until):
                used.append(piece)
                positions, unsure = rest, unsure and piece.until < until
        stripes = self._supply.service.stripes if self._book.indexed else ()
        if len(positions) and stripes:
            wanted = as_array(positions)
            owners = np.array(stripes)[wanted % len(stripes)]
            for owner in np.unique(owners).tolist():
                part = compact(wanted[owners == owner])
                used.append(self._request(lane, part, first, until, int(part[0]) % len(stripes)))
        elif len(positions) or unsure:
            task = None if self._book.indexed else lane
            used.append(self._request(lane, positions, first, until, task))
        return used

    def glance(self, lane: int, position: int) -> None:
        """Asks for a restart point of a lane that only other ranks read."""
        piece = self._request(lane, range(0), position, position, lane)
        assert piece.ticket is not None
        piece.ticket.read.glance = True

    def _request(
        self, lane: int, positions: Positions, first: int, until: int, task: int | None
    ) -> Piece:
        supply = self._supply
        read = Read(
            epoch=self._epoch,
            lane=lane,
            positions=to_message(positions),
            until=until,
            keep=task is not None and supply.keep,
            max_bytes=supply.flow.max_reply_bytes(supply.service.executors),
            pooled_bytes=supply.flow.pooled_bytes(supply.service.executors),
            live_epochs=supply.live_epochs,
        )
        if not self._book.indexed:
            self._book.link_up(read, first)
        self._unsent.append(Ticket(read, task, supply.flow.cost * len(positions)))
        piece = Piece(lane, positions, until, self._unsent[-1])
        self._outstanding[id(piece)] = piece
        self._unsent[-1].future.add_done_callback(partial(_note, self._arrived, id(piece)))
        self._lanes[lane].append(piece)
        self._highest[lane] = max(self._highest[lane], until)
        return piece

    def send(self) -> None:
        if self._unsent:
            tickets, self._unsent = self._unsent, []
            self._supply.service.submit(tickets)

    def outstanding(self) -> int:
        return len(self._outstanding) - len(self._arrived)

    def take_in_arrived(self) -> None:
        """Errors are left for whoever needs that piece."""
        while self._arrived:
            piece = self._outstanding.pop(self._arrived.popleft(), None)
            future = piece and piece.ticket and piece.ticket.future
            if piece and future and not future.cancelled() and not future.exception():
                reply = future.result().reply
                if not (reply.error or reply.diverged):
                    self.take_in(piece)

    def take_in(self, piece: Piece) -> None:
        if piece.ticket is None:
            return
        delivery, glance = self._await(piece.ticket), piece.ticket.read.glance
        reply = delivery.reply
        if reply.error or reply.diverged:
            raise ServiceError(reply.error) if reply.error else DivergenceError()
        self._supply.flow.observe(reply)
        self.counts += Counts.of(reply)
        self.stale |= self._book.absorb(piece.lane, reply, delivery.address)
        if not glance and (
            reply.count < len(piece.positions) or self._book.unsure(piece.lane, piece.until)
        ):
            self.stale = True
        piece.positions, piece.until = (
            piece.positions[: reply.count],
            min(piece.until, reply.reached),
        )
        piece.ticket, piece.delivery = None, delivery

    def _await(self, ticket: Ticket) -> Delivery:
        if ticket.future.done():
            return ticket.future.result()
        self._supply.starving.start()
        try:
            return self._supply.service.wait(ticket.future)
        finally:
            self._supply.starving.stop()

    def forget(self, counts: list[int]) -> None:
        """Lets go of the pieces that lie wholly before these counts of the lanes."""
        for lane, pieces in self._lanes.items():
            while pieces and pieces[0].until <= counts[lane]:
                pieces.popleft()

    def cancel(self) -> None:
        for piece in self._outstanding.copy().values():
            if piece.ticket:
                piece.ticket.future.cancel()
        self._outstanding, self._lanes = {}, defaultdict(deque)


def _note(arrived: deque[int], piece: int, _: object) -> None:
    arrived.append(piece)


def _without(ours: Positions, theirs: Positions) -> Positions:
    if not len(ours) or not len(theirs) or ours[0] >= end_of(theirs) or theirs[0] >= end_of(ours):
        return ours
    if isinstance(theirs, range) and theirs.step == 1 and theirs.start <= ours[0]:
        return split_at(ours, theirs.stop)[1]
    return compact(np.setdiff1d(as_array(ours), as_array(theirs), assume_unique=True))
