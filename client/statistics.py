"""What a loader counts for `stats()`."""

from dataclasses import dataclass

from feedline.protos.executor_pb2 import Reply


@dataclass
class Statistics:
    reads: int = 0
    elements: int = 0
    nbytes: int = 0
    hits: int = 0
    dropped: int = 0
    waited: float = 0.0

    def observe(self, reply: Reply) -> None:
        self.reads += 1
        self.elements += reply.count
        self.nbytes += reply.nbytes
        self.hits += reply.hits
        self.dropped += reply.dropped
