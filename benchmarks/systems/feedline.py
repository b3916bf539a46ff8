"""Feedline, with its default settings."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from systems import ENDLESS, WORKERS
from systems.server import Server, serve

ADDRESS_FILE = "dispatcher-address"


def dataset_class() -> Any:
    from feedline import Dataset

    return Dataset


def pipeline(function: Callable[[int], Any], batch_size: int | None = None) -> Any:
    dataset = dataset_class().range(ENDLESS).map(function)
    return dataset.batch(batch_size) if batch_size else dataset


@contextmanager
def cluster(workers: int = WORKERS) -> Iterator[str]:
    from feedline import LocalCluster

    with LocalCluster(workers) as local:
        yield local.address


@contextmanager
def loader(dataset: Any, workers: int = WORKERS, **options: Any) -> Iterator[Any]:
    with cluster(workers) as address, dataset.distribute(address, **options) as distributed:
        yield distributed


@contextmanager
def dispatcher() -> Iterator[str]:
    file = Path(ADDRESS_FILE)
    command = ["-m", "feedline", "dispatcher", "--port", "0", "--address-file", ADDRESS_FILE]
    with serve(command, until=lambda output: file.exists() and bool(file.read_text())):
        yield file.read_text().strip()


def worker(address: str, processes: int = WORKERS, **environment: str) -> Server:
    command = ["-m", "feedline", "worker", "--dispatcher", address, "--processes", str(processes)]
    return serve(command, until=lambda output: bool(re.search(r"\bready\b", output)), **environment)
