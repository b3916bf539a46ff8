"""Grain."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from systems import ENDLESS, WORKERS


def dataset_class() -> Any:
    from grain import MapDataset

    return MapDataset


def unthreaded(dataset: Any) -> Any:
    """Turns off Grain's reader threads, which only fight for the GIL when nothing waits on I/O."""
    from grain import ReadOptions

    return dataset.to_iter_dataset(ReadOptions(num_threads=0, prefetch_buffer_size=0))


@contextmanager
def served(dataset: Any, buffer_size: int = 2) -> Iterator[Any]:
    from absl import flags
    from grain import MultiprocessingOptions

    flags.FLAGS.mark_as_parsed()  # Grain reads absl flags, which only absl's own main parses.
    yield dataset.mp_prefetch(MultiprocessingOptions(WORKERS, per_worker_buffer_size=buffer_size))


def loader(
    function: Callable[[int], Any],
    batch_size: int | None = None,
    count: int = ENDLESS,
    buffer_size: int = 2,
) -> AbstractContextManager[Any]:
    dataset = unthreaded(dataset_class().range(count).map(function))
    return served(dataset.batch(batch_size) if batch_size else dataset, buffer_size)
