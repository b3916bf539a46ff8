"""PyTorch's DataLoader."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from systems import ENDLESS, WORKERS


@dataclass(frozen=True)
class Source:
    function: Callable[[int], Any]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.function(index)


@contextmanager
def loader(
    function: Callable[[int], Any],
    batch_size: int | None = None,
    count: int = ENDLESS,
    workers: int = WORKERS,
    **options: Any,
) -> Iterator[Any]:
    import torch

    torch.set_num_threads(1)  # Leaves the cores to the workers.
    yield torch.utils.data.DataLoader(
        Source(function, count),
        batch_size=batch_size,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",  # Forked workers share the trainer's copy of torch.
        **options,
    )


def in_lists(elements: Iterable[Any], size: int) -> Iterator[Any]:
    """What each worker gets from its copy of `elements`, sent in lists of `size`.

    With a size under 2 they go singly, as tensors in shared memory, which is best for large ones.
    """
    from torch.utils.data import DataLoader, IterableDataset, default_convert

    class Elements(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return iter(elements)

    size, collate = (size, list) if size > 1 else (1, default_convert)
    return chain.from_iterable(
        DataLoader(Elements(), size, num_workers=WORKERS, collate_fn=collate)
    )
