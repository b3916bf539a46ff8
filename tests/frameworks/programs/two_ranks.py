"""Trains under torchrun: `FRAMEWORK FOLDER RUN...`, where a run is unbroken, killed or resumed."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from frameworks import toys

import feedline.torch

EPOCHS = 3
SAVED_AT = 8
"""An epoch has 13 batches, so 6 steps: this is inside the second."""
KILLED_AT = 10
RANK = int(os.environ["RANK"])
DATA = toys.batches("stream", 13)
OPTIONS = {"last_step": "drop", "lanes": 3}


def after_step(run, step):
    if (run, step, RANK) == ("killed", KILLED_AT, 0):
        os.kill(os.getpid(), signal.SIGKILL)


def with_torch(run, folder, options):
    import torch.distributed.checkpoint as checkpoint

    if not dist.is_initialized():
        dist.init_process_group("gloo")
        check_groups()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = feedline.torch.distribute(DATA, **options)
    state, seen = {"model": model, "loader": loader}, []
    if run == "resumed":
        checkpoint.load(state, checkpoint_id=folder)
    while loader.epoch < EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            (model(batch["x"]) - batch["labels"]).square().mean().backward()
            optimizer.step()
            seen.append(batch["ids"].tolist())
            if (run, len(seen)) == ("killed", SAVED_AT):
                checkpoint.save(state, checkpoint_id=folder)
            after_step(run, len(seen))
    return model, seen


def check_groups():
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    groups = [dist.new_group([0]), dist.new_group([1])]

    def read(group):
        return list(feedline.torch.DataLoader(range(4), None, address="inline", group=group))

    assert read(None) == read(mesh["tp"]) == [RANK, RANK + 2]
    assert read(mesh["dp"]) == read(groups[RANK]) == [0, 1, 2, 3]
    for wrong, advice in ((mesh, "dimension"), (groups[1 - RANK], "not in the group")):
        try:
            read(wrong)
        except ValueError as error:
            assert advice in str(error)
        else:
            raise AssertionError(f"{wrong} was accepted")


def with_lightning(run, folder, options):
    from frameworks.lightning_toy import Model, new_trainer
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    import feedline.lightning

    model = Model()
    callbacks = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=SAVED_AT),
        LambdaCallback(on_train_batch_end=lambda trainer, *_: after_step(run, trainer.global_step)),
    ]
    trainer = new_trainer(
        max_epochs=EPOCHS, devices=2, strategy="ddp", callbacks=callbacks, enable_checkpointing=True
    )
    saved = folder / f"step={SAVED_AT}.ckpt" if run == "resumed" else None
    trainer.fit(model, feedline.lightning.Loader(trainer, DATA, **options), ckpt_path=saved)
    return model, model.seen


def with_huggingface(run, folder, options):
    from frameworks.huggingface_toy import new_trainer
    from transformers import TrainerCallback

    class Killer(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(run, state.global_step)

    trainer = new_trainer(
        folder, DATA, options, max_steps=6 * EPOCHS, save_steps=SAVED_AT, ddp_backend="gloo"
    )
    trainer.add_callback(Killer())
    trainer.train(resume_from_checkpoint=run == "resumed")
    return trainer.model, trainer.model.seen


if __name__ == "__main__":
    gc.disable()  # It takes a fifth of the time of the imports that follow.
    framework, folder, *runs = sys.argv[1:]
    for run in runs:
        checkpoints = Path(folder, "unbroken" if run == "unbroken" else "broken")
        # The resumed run has the name of the killed one, whose ranks never left the job.
        options = {**OPTIONS, "job_name": f"{Path(folder).name}-{checkpoints.name}"}
        model, seen = globals()[f"with_{framework}"](run, checkpoints, options)
        result = {"seen": seen, "weights": [weight.tolist() for weight in model.parameters()]}
        Path(folder, f"{run}-{RANK}.json").write_text(json.dumps(result))
        dist.barrier()
    dist.destroy_process_group()
