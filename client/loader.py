"""`DataServiceDataset`, the loader that `distribute` returns."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from feedline.client.options import Options
from feedline.client.served import Served
from feedline.client.service import Service
from feedline.client.subscription import Subscription
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.planner import Plan
from feedline.protos.usage_pb2 import Outlook
from feedline.transport import usage


class DataServiceDataset(Dataset):
    """One consumer of a job. It connects at its first `next()`; later ops run in this process.

    >>> with Dataset.range(3).distribute("inline") as loader:
    ...     list(loader)
    [0, 1, 2]
    """

    def __init__(self, plan: Plan, options: Options, connect: Callable[[], Service]) -> None:
        self._subscription = Subscription(plan, options, connect)
        super().__init__(Served(self._subscription))
        if options.start == "live":
            self._progress.first_epoch = self._subscription.live_epoch

    def with_padding_flag(self) -> Dataset:
        """Pairs of an element and whether it only pads the last step.

        >>> ranks = {"consumer_index": 1, "num_consumers": 2, "last_step": "pad"}
        >>> list(Dataset.range(3).distribute("inline", **ranks).with_padding_flag())
        [(1, False), (2, True)]
        """
        return self._then(Served(self._subscription, flagged=True))

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made, rates over the last few seconds, and time by op.

        >>> loader = Dataset.range(3).map(str).distribute("inline")
        >>> list(loader), loader.stats()["elements"]
        (['0', '1', '2'], 3)
        >>> [op["name"] for op in loader.stats()["ops"]]
        ['range', 'map(str)', '(sending)']
        """
        subscription, here = self._subscription, super().stats()
        service = subscription.supply and subscription.supply.service
        used = subscription.history.usage()
        return {
            **usage.figures(used),
            **usage.diagnosis(used, service.outlook if service else Outlook()),
            "trainer_ops": here["ops"],
            "reads": subscription.history.statistics.counts.reads,
            "hit_rate": used.cache_hits / max(used.elements, 1),
            "dropped": used.dropped + here["dropped"],
            "executors": service.executors if service else 0,
            "carriers": service.carriers() if service else [],
            "lanes": None if subscription.indexed else subscription.layout.lanes,
        }

    def explain(self) -> None:
        """Prints how the job runs.

        >>> Dataset.range(3).distribute("inline").explain()
        Indexed.
          range(values=range(0, 3))
        """
        plan, layout = self._subscription.plan, self._subscription.layout
        how = f"A stream in {layout.lanes} lanes, in blocks of {layout.block_length}."
        print(
            "Indexed." if self._subscription.indexed else how,
            *plan.signature.splitlines(),
            sep="\n  ",
        )

    def close(self) -> None:
        """Leaves the job. In a first-come queue, what was not delivered goes back to the others.

        >>> loader = Dataset.range(3).distribute("inline")
        >>> loader.close()
        >>> list(loader)
        Traceback (most recent call last):
        ValueError: The loader is closed.
        """
        if self._progress.current is not None:
            self._progress.current.close()
        self._subscription.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A loader cannot be pickled or copied. Call distribute in each process that reads; it "
            "needs no DataLoader round it."
        )
