"""PyTorch: loaders that know their rank and give tensors, from pipelines or map-style datasets."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from feedline.adapted import Adapted, names_ranks
from feedline.client.options import world_size
from feedline.distribute import distribute as distribute_pipeline
from feedline.pipeline import checks
from feedline.pipeline.dataset import Dataset
from feedline.tensors import Conversion, to_tensors

__all__ = ["DataLoader", "batches", "distribute", "ranks", "to_tensors"]

_INSTEAD = {
    "num_workers": "the cluster does the work, and LocalCluster(workers=n) sets its size",
    "sampler": "ranks are read from the process group; for other orders, build a pipeline",
    "batch_sampler": "build a pipeline, for example with bucket_by_sequence_length",
    "worker_init_fn": "workers seed every element, and per_process builds what a process needs",
    "persistent_workers": "workers always persist",
    "prefetch_factor": "reading ahead is tuned automatically, within max_buffer_bytes",
    "generator": "pass seed",
}


def ranks(group: Any = None) -> dict[str, int]:
    """This process's `consumer_index` and `num_consumers`, as options for any loader.

    `group` is the data-parallel process group or one-dimensional `DeviceMesh`; by default, all
    ranks. Before `init_process_group`, `RANK` and `WORLD_SIZE` are read.

    >>> ranks()
    {'consumer_index': 0, 'num_consumers': 1}
    """
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise ValueError('Pass only the data-parallel dimension of the mesh, as in mesh["dp"].')
        group = group.get_group()
    if group is not None or (dist.is_available() and dist.is_initialized()):
        index, count = dist.get_rank(group), dist.get_world_size(group)
        if index < 0:
            raise ValueError("This process is not in the group. Pass its own data-parallel group.")
    elif (count := world_size()) > 1 and not os.environ.get("RANK", "").isdecimal():
        raise ValueError(
            f"WORLD_SIZE is {count}, but RANK is not set. Call init_process_group first, or pass "
            "consumer_index and num_consumers."
        )
    else:
        index = int(os.environ["RANK"]) if count > 1 else 0
    return {"consumer_index": index, "num_consumers": count}


def distribute(
    dataset: Dataset,
    address: str | None = None,
    *,
    group: Any = None,
    device: Any = None,
    pin_memory: bool = False,
    prefetch: int = 2,
    **options: Any,
) -> Adapted:
    """`dataset.distribute` for this rank of `group`, with arrays as tensors.

    With `device` or `pin_memory`, a thread keeps `prefetch` elements moved or pinned.

    >>> list(distribute(Dataset.range(3).batch(2), "inline"))
    [tensor([0, 1]), tensor([2])]
    """
    if not names_ranks(options):
        options |= ranks(group)
    elif group is not None:
        raise ValueError("Pass either group, or consumer_index and num_consumers, not both.")
    conversion = Conversion(device, pin_memory, checks.integer("prefetch", prefetch, 1))
    return Adapted(distribute_pipeline(dataset, address, **options), conversion)


def batches(
    dataset: Any,
    batch_size: int | None = 1,
    shuffle: bool = False,
    *,
    collate_fn: Callable[[Any], Any] | None = None,
    drop_last: bool = False,
    seed: int = 0,
) -> Dataset:
    """The pipeline that gives what PyTorch's DataLoader makes of a map-style dataset.

    >>> list(batches([(0, "a"), (1, "b")], batch_size=2))
    [[tensor([0, 1]), ('a', 'b')]]
    """
    if isinstance(dataset, Dataset):
        raise TypeError("This is a pipeline already. Batch it, and pass it to distribute.")
    if isinstance(dataset, torch.utils.data.IterableDataset):
        raise TypeError(
            "An IterableDataset has no indices to share out. Use Dataset.from_generator, or "
            "Dataset.range(shards).flat_map(read_shard) to read it in parallel."
        )
    elements = Dataset.from_sequence(dataset)
    collate = collate_fn or torch.utils.data.default_collate
    if batch_size is not None and getattr(dataset, "__getitems__", None):
        elements, collate = Dataset.range(len(dataset)), partial(_fetch, dataset, collate)
    elements = (elements.shuffle() if shuffle else elements).with_seed(seed)
    if batch_size is None:
        return elements.map(collate_fn or torch.utils.data.default_convert)
    return elements.batch(batch_size, drop_last, collate)


def _fetch(dataset: Any, collate: Callable[[Any], Any], indices: list[int]) -> Any:
    return collate(dataset.__getitems__(indices))


def DataLoader(
    dataset: Any,
    batch_size: int | None = 1,
    shuffle: bool = False,
    *,
    collate_fn: Callable[[Any], Any] | None = None,
    drop_last: bool = False,
    seed: int = 0,
    **options: Any,
) -> Adapted:
    """In place of PyTorch's DataLoader and DistributedSampler. `options` go to `distribute`.

    >>> list(DataLoader(range(3), batch_size=2, address="inline"))
    [tensor([0, 1]), tensor([2])]
    """
    for name in sorted(options.keys() & _INSTEAD):
        raise TypeError(f"Leave out {name}: {_INSTEAD[name]}.")
    pipeline = batches(
        dataset, batch_size, shuffle, collate_fn=collate_fn, drop_last=drop_last, seed=seed
    )
    return distribute(pipeline, **options)
