"""JAX: a loader for each process, with global arrays and the state methods that Grain has."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from feedline.adapted import Adapted, map_leaves, names_ranks
from feedline.distribute import distribute as distribute_pipeline
from feedline.pipeline import checks
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.passes import Pass

__all__ = ["Loader", "distribute"]


class _Pass(Pass):
    get_state = Pass.state_dict
    set_state = Pass.load_state_dict


class Loader(Adapted):
    """It and its iterators have `get_state` and `set_state`.

    >>> loader, resumed = (distribute(Dataset.range(3), "inline") for _ in range(2))
    >>> next(iter(loader))
    0
    >>> resumed.set_state(loader.get_state())
    >>> list(resumed)
    [1, 2]
    """

    def __iter__(self) -> _Pass:
        return _Pass(self._op, self._progress, self._signature)

    def get_state(self) -> dict[str, Any]:
        """As `state_dict`."""
        return self.state_dict()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """As `load_state_dict`."""
        self.load_state_dict(state)


def distribute(
    dataset: Dataset,
    address: str | None = None,
    *,
    sharding: Any = None,
    prefetch: int = 2,
    **options: Any,
) -> Loader:
    """`dataset.distribute` with one rank for each JAX process.

    With a `sharding`, the batches of a step become global arrays, of which a thread keeps
    `prefetch` on the devices. Without one they stay NumPy arrays.

    >>> sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    >>> list(distribute(Dataset.range(2).batch(2), "inline", sharding=sharding))
    [Array([0, 1], dtype=int32)]
    """
    prefetch = checks.integer("prefetch", prefetch, 1)
    if not (sharding is None or isinstance(sharding, jax.sharding.Sharding)):
        raise TypeError(
            f"sharding must be a Sharding, not a {type(sharding).__name__}. Pass, for example, "
            'NamedSharding(mesh, PartitionSpec("data")).'
        )
    if not names_ranks(options):
        options |= {"consumer_index": jax.process_index(), "num_consumers": jax.process_count()}

    def convert(loader: Dataset) -> Dataset:
        if sharding is None:
            return loader
        return loader.map(partial(map_leaves, partial(_global, sharding))).prefetch(prefetch)

    return Loader(distribute_pipeline(dataset, address, **options), convert)


def _global(sharding: Any, value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind not in "OSUTMm":
        return jax.make_array_from_process_local_data(sharding, value)
    return value
