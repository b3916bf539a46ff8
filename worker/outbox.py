"""One consumer's replies, in the order of its reads, from being computed to being sent."""

import asyncio
from collections import deque

from feedline.transport.carriers import Packed
from feedline.transport.channels import PART_BYTES

_MAX_UNSENT = 16
"""Replies computed for one consumer and not yet sent. A stalled consumer holds no more."""
_GATHER_SECONDS = 0.025


class Outbox:
    """A message costs both sides far more than a reply in it, so short reads share one."""

    def __init__(self) -> None:
        self._replies: deque[asyncio.Future[Packed]] = deque()
        self._room = asyncio.Semaphore(_MAX_UNSENT)
        self._changed = asyncio.Event()
        self._ended = False

    async def wait_for_room(self) -> None:
        await self._room.acquire()

    def put(self, reply: asyncio.Future[Packed]) -> None:
        self._replies.append(reply)
        self._changed.set()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    async def take(self) -> list[Packed]:
        """The replies for the next message, or none at the end."""
        replies = self._replies
        while not replies and not self._ended:
            self._changed.clear()
            await self._changed.wait()
        if not replies:
            return []
        size = _size(await replies[0])
        # Half of the reads are left to keep the executor busy until their successors come.
        if size < PART_BYTES and len(replies) >= 4:
            await asyncio.wait([replies[len(replies) // 2 - 1]], timeout=_GATHER_SECONDS)
        taken = [replies.popleft().result()]
        while (
            replies
            and replies[0].done()
            and (size := size + _size(replies[0].result())) < PART_BYTES
        ):
            taken.append(replies.popleft().result())
        for _ in taken:
            self._room.release()
        return taken


def _size(packed: Packed) -> int:
    return packed[0].ByteSize() + sum(buffer.nbytes for buffer in packed[1])
