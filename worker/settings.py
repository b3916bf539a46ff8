"""What a worker is told on its command line, and tells its executors."""

from dataclasses import dataclass, field

DRAIN_SECONDS = 10


@dataclass(frozen=True)
class Settings:
    dispatcher: str
    processes: int
    host: str
    advertise_host: str
    """Empty until it is chosen, unless the command line names it."""
    ports: list[int]
    """The first and the last; 0 for any."""
    cache_bytes: int | None
    """For each executor."""
    tags: list[str] = field(default_factory=list)
    gpus: bool = False
    unloadable: list[str] = field(default_factory=list)
    """The jobs whose pipelines have crashed one executor after another as they loaded."""

    def port_range(self) -> range:
        return range(self.ports[0], self.ports[1] + 1)
