"""PyTorch's DataLoader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
