"""PyTorch Lightning: a loader that follows the Trainer's ranks, epochs and checkpoints."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import feedline.torch
from feedline.adapted import Adapted, names_ranks
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.errors import StateError

__all__ = ["Loader"]

_KEYS = {"epoch", "batches", "ranks", "loader"}
_REMEMBERED = 3
"""States kept: of the batch read ahead, of the one in a step, and of the last one trained on."""


class Loader:
    """Batches of `dataset` for any of `trainer`'s loops. `options` are as in `feedline.torch`.

    >>> trainer = lightning.Trainer(max_epochs=2)
    >>> trainer.fit(model, Loader(trainer, batches, last_step="drop"), ckpt_path="last")
    """

    def __init__(
        self, trainer: Any, dataset: Dataset, address: str | None = None, **options: Any
    ) -> None:
        if not hasattr(trainer, "fit_loop"):
            raise TypeError(
                f"The first argument is the Lightning Trainer, not a {type(trainer).__name__}. In "
                "train_dataloader() and the like, pass self.trainer."
            )
        self._trainer = trainer
        self._dataset = dataset
        self._options = {"address": address, **options}
        self._states: dict[int, dict[str, Any] | StateError] = {}
        """By Lightning's count of batches in the epoch."""
        self._resumed_at = 0

    @cached_property
    def _loader(self) -> Adapted:
        """Made on first use, since ranks exist only once the Trainer has launched them."""
        options = self._options
        # These are the data-parallel ranks, also under a model-parallel strategy.
        sampler = self._trainer.distributed_sampler_kwargs
        if sampler and not names_ranks(options) and "group" not in options:
            options = {
                "consumer_index": sampler["rank"],
                "num_consumers": sampler["num_replicas"],
                **options,
            }
        return feedline.torch.distribute(self._dataset, **options)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Lightning calls this once as a check, just before it decides whether to load a state.
        if self._trainer.training:
            _reopen_stopped_epoch(self._trainer.fit_loop)
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        # Lightning tells a sampler the epoch only after it has read ahead, so ask for it instead.
        self._loader.set_epoch(self._trainer.fit_loop.epoch_progress.current.processed)
        if not self._trainer.training:
            yield from self._loader
            return
        count, self._resumed_at, self._states = self._resumed_at, 0, {}
        self._remember(count)
        for batch in self._loader:
            count += 1
            self._remember(count)
            yield batch

    def _remember(self, count: int) -> None:
        self._states.pop(count - _REMEMBERED, None)
        try:
            self._states[count] = self._loader.state_dict()
        except StateError as error:  # That matters only if a checkpoint is taken there.
            self._states[count] = error

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was trained on. Lightning calls this."""
        loop = self._trainer.fit_loop
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
        done = batches.current.processed
        step = inspect.signature(self._trainer.lightning_module.training_step)
        # A step that takes the iterator reads any number of batches, and none is read ahead.
        reached = max(self._states, default=0) if "dataloader_iter" in step.parameters else done
        state = self._states.get(reached) if epochs.started == epochs.ready else None
        if isinstance(state, StateError):
            raise state
        # After a checkpoint from validation, Lightning goes back to run the epoch's last hooks.
        over = batches.is_last_batch and done == batches.current.ready
        over = over and not self._trainer.validating
        return {
            "epoch": epochs.processed if state is None else state["epoch"] + over,
            "batches": 0 if state is None or over else done,
            "ranks": self._loader.num_consumers,
            "loader": state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves the loader, and Lightning's counts with it, to a state. Lightning calls this."""
        if state.keys() != _KEYS:
            raise StateError(
                "The checkpoint holds the state of another kind of loader. Load only its weights, "
                "or resume from a checkpoint that was saved at the end of an epoch."
            )
        loop, done = self._trainer.fit_loop, state["batches"]
        if state["loader"] is not None:
            self._loader.load_state_dict(state["loader"])
        if not done:
            _start_epoch(loop, state["epoch"])
            return
        if state["ranks"] != self._loader.num_consumers:
            done = self._loader.steps_before(state["loader"])
        _continue_epoch(loop, state["epoch"], done)
        self._resumed_at, self._states = done, {done: state["loader"]}

    def stats(self) -> dict[str, Any]:
        """As `DataServiceDataset.stats`."""
        return self._loader.stats()

    def close(self) -> None:
        """As `DataServiceDataset.close`."""
        self._loader.close()


# Left to itself, Lightning resumes from the edge of an epoch, or from a run that max_steps cut
# short, with counts that skip an epoch or make the next checkpoint lose the loader's state.


def _set_epochs(loop: Any, started: int, ended: int) -> None:
    for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
        epochs.ready = epochs.started = started
        epochs.processed = epochs.completed = ended


def _reopen_stopped_epoch(loop: Any) -> None:
    """Lightning would skip the rest of an epoch that `max_time` or `should_stop` ended."""
    for state in loop._combined_loader_states_to_load:
        if state.keys() == _KEYS and state["batches"]:
            _set_epochs(loop, state["epoch"] + 1, state["epoch"])
            loop.restarting = True


def _start_epoch(loop: Any, epoch: int) -> None:
    _set_epochs(loop, epoch, epoch)
    batches = loop.epoch_loop.batch_progress
    # The batch in whose last hook the checkpoint was saved has not been counted yet.
    loop.epoch_loop._batches_that_stepped += batches.total.processed - batches.total.completed
    batches.total.completed = batches.total.processed
    batches.reset_on_run()
    loop.epoch_loop.restarting = False


def _continue_epoch(loop: Any, epoch: int, done: int) -> None:
    _set_epochs(loop, epoch + 1, epoch)
    batches = loop.epoch_loop.batch_progress.current
    batches.increment_by(done - batches.processed)
