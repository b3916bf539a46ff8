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


def iterable(dataset: Any) -> Any:
    return unthreaded(dataset) if isinstance(dataset, dataset_class()) else dataset


def experimental() -> Any:
    from grain import experimental

    return experimental


def shuffled(dataset: Any, size: int) -> Any:
    return experimental().WindowShuffleIterDataset(unthreaded(dataset), window_size=size, seed=0)


def prefetched(dataset: Any, size: int) -> Any:
    return experimental().ThreadPrefetchIterDataset(unthreaded(dataset), prefetch_buffer_size=size)


def packed(sequences: Any, length: int) -> Any:
    """The same packing as Feedline's."""
    features = unthreaded(sequences.map(lambda tokens: {"tokens": tokens}))
    return experimental().ConcatThenSplitIterDataset(features, length_struct={"tokens": length})


def flat_mapped(function: Callable[[int], list[Any]]) -> Any:
    class Transform(experimental().FlatMapTransform):
        def flat_map(self, index: int) -> list[Any]:
            return function(index)

    indices = unthreaded(dataset_class().range(ENDLESS))
    return experimental().FlatMapIterDataset(indices, Transform())


def interleaved(function: Callable[[int], Any], cycle_length: int) -> Any:
    inputs = dataset_class().range(10**6).map(lambda index: unthreaded(function(index)))
    return experimental().InterleaveIterDataset(
        inputs, cycle_length=cycle_length, iter_buffer_size=16
    )


def round_robin(datasets: list[Any]) -> Any:
    from grain.transforms import DatasetSelectionMap

    class RoundRobin(DatasetSelectionMap):
        def __len__(self) -> int:
            return ENDLESS

        def __getitem__(self, index: int) -> tuple[int, int]:
            return index % len(datasets), index // len(datasets)

    return dataset_class().select_from_datasets(datasets, RoundRobin())
