"""Reads a stream, or one lane of it, from first to last with restart points and digests."""

import base64
import json
import zlib

from feedline.pipeline.chunk import Chunk
from feedline.pipeline.context import Context, Leftover, Leftovers
from feedline.pipeline.errors import StateError
from feedline.pipeline.keys import Hashes
from feedline.pipeline.op import Json
from feedline.pipeline.pacing import MAX_CHUNK
from feedline.pipeline.rows import Items
from feedline.pipeline.state import MAX_STATE_BYTES


class Cursor:
    def __init__(self, context: Context, restart_point: Json = None) -> None:
        self.run = context.run
        self.position = self.digest = 0
        self.ended = False
        self._pacer = context.pacer()
        self._node = context.open(self.run.root)
        if restart_point is not None:
            self.position, self.digest, state, _ = restart_point
            self.run.leftovers.update(leftovers_in(restart_point))
            self._node.load(state)

    def read(self, most: int = MAX_CHUNK) -> tuple[Items, Hashes]:
        """The next chunk, and the digest after each of its elements."""
        count = max(1, min(most, self._pacer.size, self._node.at_hand()))
        self._pacer.begin()
        chunk: Chunk = self._node.get(range(self.position, self.position + count))
        self._pacer.end(count, chunk.items)
        digests = chunk.digests(self.position, self.digest)
        self.position += len(chunk)
        self.digest = int(digests[-1]) if len(chunk) else self.digest
        self.ended = len(chunk) < count
        return chunk.items, digests

    def replay(self, position: int) -> None:
        """Goes forward over what was read before."""
        self.run.runtime.replaying = True
        try:
            while self.position < position and not self.ended:
                self.read(position - self.position)
        finally:
            self.run.runtime.replaying = False

    def restart_point(self) -> Json:
        leftovers = {key: leftover.state for key, leftover in self.run.leftovers.items()}
        return [self.position, self.digest, self._node.save(), leftovers]


def leftovers_in(restart_point: Json) -> Leftovers:
    return {key: Leftover(state) for key, state in restart_point[3].items()}


def pack(restart_point: Json) -> str:
    """A restart point as the short text that travels to consumers and into their states."""
    text = json.dumps(restart_point, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def unpack(packed: str) -> Json:
    try:
        return json.loads(
            zlib.decompressobj().decompress(base64.b64decode(packed), MAX_STATE_BYTES)
        )
    except (ValueError, zlib.error) as error:
        raise StateError(f"A restart point is damaged or too large: {error}") from None
