"""The Hugging Face Trainer, with its training batches from Feedline."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME

import feedline.torch
from feedline.adapted import Adapted, names_ranks
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.errors import StateError

__all__ = ["Trainer"]

_KEY = "feedline"
"""Among the callbacks' states in trainer_state.json, so no checkpoint is complete without it."""

_HOOKS = (
    "_init_training_state",
    "_inner_training_loop",
    "_load_callback_state",
    "_save_checkpoint",
    "get_resumed_dataloader",
    "set_initial_training_values",
)
# An override that is never called would resume at the wrong batch without a word.
if _missing := [name for name in _HOOKS if not hasattr(transformers.Trainer, name)]:
    raise ImportError(
        f"The Trainer of transformers {transformers.__version__} has no {', '.join(_missing)}. "
        "feedline.huggingface is tested with transformers 5.27: install that."
    )


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`train_dataset` is a pipeline of batches, or a map-style dataset for workers to collate.

    `loader_options` go to `feedline.torch.distribute`.

    >>> trainer = Trainer(model, args, train_dataset=batches, loader_options={"job_name": "sft"})
    >>> trainer.train(resume_from_checkpoint=True)
    """

    def __init__(
        self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._loader_options = dict(loader_options or {})
        self._loader: Adapted | None = None
        self._saved: dict[str, Any] | None = None
        """The loader's state in the checkpoint that is being resumed."""
        self._saved_step = 0
        self._start: tuple[int, int] | None = None
        """The epoch to resume, and how many of its batches count as done."""
        held_out = self.eval_dataset
        for dataset in held_out.values() if isinstance(held_out, dict) else [held_out]:
            _check_held_out(dataset)

    def get_train_dataloader(self) -> Adapted:
        """Not a DataLoader, which Accelerate would share out among the ranks a second time."""
        args = self.args
        options = {
            "last_step": "drop" if args.dataloader_drop_last else "pad",
            "pin_memory": args.dataloader_pin_memory and torch.cuda.is_available(),
            **self._loader_options,
        }
        split = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        if split > 1 and not (names_ranks(options) or "group" in options):
            raise ValueError(
                f"{split} ranks work on each batch, so they must read the same data. Pass the "
                'data-parallel group, as in loader_options={"group": mesh["dp"]}.'
            )
        return feedline.torch.distribute(self._pipeline(), **options)

    def _pipeline(self) -> Dataset:
        args, dataset = self.args, self.train_dataset
        if isinstance(dataset, Dataset):
            return dataset
        if dataset is None:
            raise ValueError("Training needs a train_dataset: a pipeline or a map-style dataset.")
        order = getattr(args, "train_sampling_strategy", "random")
        if order not in ("random", "sequential"):
            raise ValueError(
                f"train_sampling_strategy={order!r} needs a sampler. Pass a pipeline of batches as "
                "train_dataset instead; bucket_by_sequence_length groups by length."
            )
        return feedline.torch.batches(
            dataset,
            self._train_batch_size,
            shuffle=order == "random",
            collate_fn=self._get_collator_with_removed_columns(self.data_collator, "training"),
            drop_last=args.dataloader_drop_last,
            seed=args.seed if args.data_seed is None else args.data_seed,
        )

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        _check_held_out(dataset)
        return super()._get_dataloader(dataset, *args, **kwargs)

    def _inner_training_loop(
        self, *args: Any, resume_from_checkpoint: str | None = None, **kwargs: Any
    ) -> Any:
        self._saved = self._start = None
        if resume_from_checkpoint is not None:
            self._read_checkpoint(Path(resume_from_checkpoint, TRAINER_STATE_NAME))
        try:
            return super()._inner_training_loop(
                *args, resume_from_checkpoint=resume_from_checkpoint, **kwargs
            )
        finally:
            if self._loader is not None:
                self._loader.close()

    def _read_checkpoint(self, file: Path) -> None:
        if not file.is_file():  # Weights alone: the Trainer starts at step 0.
            return
        state = json.loads(file.read_text(encoding="utf-8"))
        self._saved = (state.get("stateful_callbacks") or {}).get(_KEY)
        self._saved_step = state["global_step"]
        if self._saved is not None:
            # Skipping costs nothing here, and with this set the Trainer would count from batch 0.
            self.args.ignore_data_skip = False
        elif not self.args.ignore_data_skip:
            raise StateError(
                f"{file} was not saved by this Trainer, and has no position in the data. Set "
                "ignore_data_skip=True to resume from the start of its epoch."
            )

    def set_initial_training_values(self, args: Any, dataloader: Adapted) -> tuple[Any, ...]:
        """Loads the state, and corrects the plan for steps taken with another number of ranks."""
        self._loader = dataloader
        values = super().set_initial_training_values(args, dataloader)
        if (saved := self._saved) is None:
            return tuple(values)
        epochs, per_epoch, *counts, length, max_steps = values
        dataloader.load_state_dict(saved)
        window, done = args.gradient_accumulation_steps, dataloader.steps_before(saved)
        if not transformers.trainer_utils.has_length(dataloader):
            done = window * min(math.ceil(done / window), self._saved_step)
        else:
            at_epoch_end = self._saved_step + math.ceil((length - done) / window)
            surplus = at_epoch_end - (saved["epoch"] + 1) * per_epoch
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - surplus) / per_epoch)
            else:
                max_steps += surplus
        over = saved["finished"] or done == length
        self._start = (saved["epoch"] + 1, 0) if over else (saved["epoch"], done - done % window)
        return epochs, per_epoch, *counts, length, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        # The Trainer derives these from its step, which is wrong for streams and for other ranks.
        derived = super()._init_training_state(*args, **kwargs)
        return self._start or derived

    def get_resumed_dataloader(self, dataloader: Adapted, num_batches: int) -> Adapted:
        """The loader is at its position already, so nothing is replayed."""
        return dataloader

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(_KEY, None)
        super()._load_callback_state()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._loader is not None:
            self.state.stateful_callbacks[_KEY] = self._loader.state_dict()
        super()._save_checkpoint(*args, **kwargs)


def _check_held_out(dataset: Any) -> None:
    if isinstance(dataset, Dataset):
        raise TypeError(
            "Evaluation and prediction use the Trainer's own DataLoader, which cannot read a "
            "pipeline. Pass a map-style dataset, or list(pipeline) of one that is not batched."
        )
