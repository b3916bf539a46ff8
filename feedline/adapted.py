"""What the framework adapters share: a loader that converts its elements in the trainer."""

from collections.abc import Callable, Mapping
from typing import Any

from feedline.client.loader import DataServiceDataset
from feedline.pipeline import trees
from feedline.pipeline.dataset import Dataset


class Adapted(DataServiceDataset):
    """`source` with the ops of `convert` after it. It is still a loader, with the same state."""

    def __init__(self, source: DataServiceDataset, convert: Callable[[Dataset], Dataset]) -> None:
        Dataset.__init__(self, convert(source)._op)
        self._subscription, self._progress = source._subscription, source._progress
        self._convert = convert

    def with_padding_flag(self) -> Dataset:
        return self._convert(super().with_padding_flag())

    @property
    def num_consumers(self) -> int:
        """The number of ranks, as given or as read from the framework."""
        return self._subscription.options.count

    def steps_before(self, state: Mapping[str, Any]) -> int:
        """The steps that a framework should count as done, though other ranks saved the state.

        Frameworks stop when their count reaches `len`, so it is `len` less the steps to come.
        """
        position: int = state["position"]
        total, steps = self._subscription.total, self._subscription.steps(position)
        if total is None:
            return position // steps.count
        mine, pad = steps.mine(range(position, steps.end(total)))
        return len(self) - (0 if state["finished"] else len(mine) + (pad is not None))


def names_ranks(options: Mapping[str, Any]) -> bool:
    """Whether the user has said which consumer this is, so that the framework is not asked."""
    return "consumer_index" in options or "num_consumers" in options


def map_leaves(fn: Callable[[Any], Any], element: Any) -> Any:
    fields = trees.fields_of(element)
    if fields is None:
        return fn(element)
    return trees.rebuild(element, [map_leaves(fn, child) for child in fields.values()])
