import pickle

import lightning
import pytest
import torch
from frameworks import toys
from frameworks.lightning_toy import Model, new_trainer

import feedline as fl
from feedline.lightning import Loader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
both_kinds = pytest.mark.parametrize("kind", ["indexed", "stream"])


class Validating(Model):
    def validation_step(self, batch):
        self.validated.append(batch["ids"].tolist())


class SaveEverywhere(lightning.Callback):
    """Keeps (path, batches trained on) for each hook in which a checkpoint can be saved."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, model, *_):
        if not trainer.sanity_checking:
            path = self.folder / f"{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved.append((path, len(model.seen)))

    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = save


def fit(dataset, checkpoint=None, *, model=None, options=None, **flags):
    model, trainer = model or Model(), new_trainer(**flags)
    model.train_dataloader = lambda: Loader(trainer, dataset, **options or {"address": "inline"})
    if isinstance(model, Validating):
        model.val_dataloader = lambda: Loader(trainer, toys.batches("stream", 2), "inline")
    trainer.fit(model, ckpt_path=checkpoint)
    return model


def rank(index, count, last_step="drop"):
    ranks = {"consumer_index": index, "num_consumers": count, "last_step": last_step}
    return {"address": "inline", **ranks}


@both_kinds
@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (Model, {"max_epochs": 3}),
        (Model, {"max_steps": 8}),
        (Model, {"max_epochs": 3, "limit_train_batches": 2}),
        (Model, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        (Validating, {"max_epochs": 3}),
        (Validating, {"max_steps": 8, "val_check_interval": 2}),
    ],
    ids=["epochs", "steps", "limited", "reloaded", "validated", "validated inside"],
)
def test_a_checkpoint_from_any_hook_resumes_exactly(kind, make, flags, tmp_path):
    dataset, saver = toys.batches(kind, 3), SaveEverywhere(tmp_path)
    unbroken = fit(dataset, model=make(), callbacks=[saver], **flags)
    limit = flags.get("limit_train_batches")
    expected = toys.flat(epoch[:limit] for epoch in toys.epochs(dataset, 3))
    assert unbroken.seen == expected[: flags.get("max_steps")]
    for path, done in saver.saved:
        resumed = fit(dataset, path, model=make(), **flags)
        assert resumed.seen == unbroken.seen[done:], path
        assert resumed.places == unbroken.places[done:], path
        assert torch.equal(resumed.linear.weight, unbroken.linear.weight), path


@both_kinds
def test_a_run_resumed_after_every_step_is_one_run(kind, tmp_path):
    dataset, checkpoint, seen = toys.batches(kind, 3), None, []
    for step in range(9):
        saver = SaveEverywhere(tmp_path / str(step))
        seen += fit(dataset, checkpoint, max_epochs=3, callbacks=[saver]).seen[:1]
        checkpoint = next(path for path, done in saver.saved if done == 1)
    assert seen == toys.flat(toys.epochs(dataset, 3))


@both_kinds
def test_a_run_that_max_steps_cut_short_goes_on_inside_its_epoch(kind, tmp_path):
    dataset = toys.batches(kind)
    fit(dataset, max_steps=8).trainer.save_checkpoint(tmp_path / "end.ckpt")
    resumed = fit(dataset, tmp_path / "end.ckpt", max_steps=14)
    assert resumed.seen == toys.flat(toys.epochs(dataset, 3))[8:14]


@both_kinds
@pytest.mark.parametrize("make", [Model, Validating])
def test_a_run_told_to_stop_goes_on_inside_its_epoch(kind, make, tmp_path):
    dataset, saver = toys.batches(kind), SaveEverywhere(tmp_path)
    # This is how max_time and early stopping end a run.
    stop = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(
            trainer, "should_stop", trainer.global_step == 2
        )
    )
    stopped = fit(dataset, model=make(), max_epochs=2, callbacks=[stop, saver])
    checkpoint, done = saver.saved[-1]
    assert done == 2 and stopped.current_epoch == 1
    resumed = fit(dataset, checkpoint, model=make(), max_epochs=2)
    assert resumed.seen == toys.flat(toys.epochs(dataset, 2))[done:]


@both_kinds
@pytest.mark.parametrize("failing", [4, 6])
def test_a_step_that_raised_is_taken_again(kind, failing, tmp_path):
    class Failing(Model):
        def on_before_backward(self, loss):
            if len(self.seen) == failing:
                raise ZeroDivisionError

    dataset, saver = toys.batches(kind), lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        fit(dataset, model=Failing(), max_epochs=2, callbacks=[saver], enable_checkpointing=True)
    resumed = fit(dataset, saver.ckpt_path, max_epochs=2)
    assert resumed.seen == toys.flat(toys.epochs(dataset, 2))[failing - 1 :]


@both_kinds
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3)])
def test_other_ranks_read_the_rest_of_the_epoch(kind, before, after, tmp_path):
    dataset, saver = toys.batches(kind, 13), SaveEverywhere(tmp_path)
    fit(dataset, options=rank(0, before), max_epochs=1, callbacks=[saver])
    checkpoint = next(path for path, done in saver.saved if done == 2)
    first, second = toys.epochs(dataset, 2)
    for index in range(after):
        resumed = fit(dataset, checkpoint, options=rank(index, after), max_epochs=2)
        parts = first[2 * before :], second
        expected = [part[: len(part) - len(part) % after][index::after] for part in parts]
        assert resumed.seen == toys.flat(expected)
        if kind == "indexed":
            assert resumed.places[len(expected[0]) - 1] == (0, 13 // after - 1)


def test_a_step_that_takes_the_iterator_resumes_exactly(tmp_path):
    class TwoAtOnce(Model):
        def training_step(self, dataloader_iter):
            steps = [next(dataloader_iter)[:2], next(dataloader_iter)[:2]]
            return sum(Model.training_step(self, *step) for step in steps)

    dataset, saver = toys.batches("stream"), SaveEverywhere(tmp_path)
    unbroken = fit(dataset, model=TwoAtOnce(), max_epochs=1, callbacks=[saver])
    checkpoint = next(path for path, done in saver.saved if done == 4)
    assert fit(dataset, checkpoint, model=TwoAtOnce(), max_epochs=1).seen == unbroken.seen[4:] != []


def test_loaders_rebuilt_each_epoch_share_a_named_job(small_address, job):
    dataset, options = toys.batches("stream"), {"address": small_address, "job_name": job}
    model = fit(dataset, options=options, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert model.seen == toys.flat(toys.epochs(dataset, 3))


def test_validation_reads_everything_after_a_partial_sanity_check():
    model = fit(toys.batches("indexed"), model=Validating(), max_epochs=2, num_sanity_val_steps=1)
    first, second = toys.epochs(toys.batches("stream", 2), 2)
    assert model.validated == first[:1] + first + second


def test_a_queue_trains_and_is_refused_only_at_a_checkpoint(job, tmp_path):
    options = {"address": "inline", "job_name": job, "consumer_index": None}
    model = fit(toys.batches("indexed"), options=options, max_epochs=1)
    assert len(model.seen) == 6
    with pytest.raises(fl.StateError, match="first-come queue"):
        model.trainer.save_checkpoint(tmp_path / "queue.ckpt")


def test_nothing_connects_before_the_first_batch_so_spawned_ranks_can_unpickle_it():
    loader = Loader(new_trainer(), fl.Dataset.range(4), "inline")
    iter(loader)
    assert list(pickle.loads(pickle.dumps(loader))) == [0, 1, 2, 3]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"pass self\.trainer"):
        Loader(fl.Dataset.range(1), "inline")
    with pytest.raises(fl.StateError, match="another kind of loader"):
        Loader(new_trainer(), fl.Dataset.range(1), "inline").load_state_dict({"index": 3})
