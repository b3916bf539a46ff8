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

    def take_from(self, other: "Statistics") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)
            setattr(other, name, 0)

    def observe(self, reply: Reply) -> None:
        self.reads += 1
        self.elements += reply.count
        self.nbytes += reply.nbytes
        self.hits += reply.hits
        self.dropped += reply.dropped
