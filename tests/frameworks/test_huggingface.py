import importlib
import json
import sys

import numpy as np
import pytest
import torch
import transformers
from frameworks import toys
from frameworks.huggingface_toy import new_trainer

import feedline as fl
import feedline.huggingface

INLINE = {"address": "inline"}
EXAMPLES = [{**toys.example(i, np.random.default_rng(i)), "unused": "text"} for i in range(7)]


def train(folder, dataset, checkpoint=None, options=INLINE, **arguments):
    trainer = new_trainer(folder, dataset, options, **arguments)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def rank(index, count):
    return {**INLINE, "consumer_index": index, "num_consumers": count, "last_step": "drop"}


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("indexed", {"num_train_epochs": 2}),
        ("indexed", {"max_steps": 7, "gradient_accumulation_steps": 2}),
        ("indexed", {"num_train_epochs": 3, "save_strategy": "epoch"}),
        ("stream", {"max_steps": 11, "ignore_data_skip": True}),
        ("stream", {"max_steps": 7, "gradient_accumulation_steps": 2}),
        ("stream", {"max_steps": 11, "save_strategy": "epoch"}),
    ],
)
def test_every_checkpoint_resumes_exactly(kind, arguments, tmp_path):
    dataset = toys.batches(kind, 5)
    unbroken = train(tmp_path / "a", dataset, **arguments)
    seen, last = unbroken.model.seen, unbroken.state.global_step
    assert len(seen) >= 10 and seen == toys.flat(toys.epochs(dataset, 3))[: len(seen)]
    done_after = [0, 2, 4, 5, 7, 9, 10] if "gradient_accumulation_steps" in arguments else range(15)
    steps = [step for step in range(last) if (tmp_path / f"a/checkpoint-{step}").exists()]
    assert len(steps) >= 2
    for step in steps:
        resumed = train(tmp_path / "b", dataset, tmp_path / f"a/checkpoint-{step}", **arguments)
        assert resumed.model.seen == seen[done_after[step] :], step
        assert resumed.state.global_step == last
        assert torch.equal(resumed.model.linear[1].weight, unbroken.model.linear[1].weight), step


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3)])
def test_other_ranks_finish_the_epochs_and_the_schedule(before, after, window, tmp_path):
    dataset = toys.batches("indexed", 13)
    arguments = {"num_train_epochs": 3, "gradient_accumulation_steps": window}
    step = -(-(13 // before) // window) + 1
    train(tmp_path, dataset, options=rank(0, before), **{**arguments, "save_steps": step})
    checkpoint = tmp_path / f"checkpoint-{step}"
    resumed = train(tmp_path, dataset, checkpoint, rank(0, after), save_strategy="no", **arguments)
    _, second, third = toys.epochs(dataset, 3)
    parts = second[window * before :], third
    assert resumed.model.seen == toys.flat(p[: len(p) - len(p) % after : after] for p in parts)
    assert resumed.state.global_step == resumed.state.max_steps


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_fewer_ranks_still_reach_max_steps(kind, tmp_path):
    dataset = toys.batches(kind, 12)
    train(tmp_path, dataset, options=rank(0, 4), max_steps=12, save_steps=7)
    resumed = train(tmp_path, dataset, tmp_path / "checkpoint-7", max_steps=12, save_strategy="no")
    assert resumed.model.seen == toys.epochs(dataset, 3)[2][4:9]


def test_resuming_replays_nothing(tmp_path):
    computed = []
    dataset = fl.Dataset.range(10**6).map(lambda i: computed.append(i) or i)
    dataset = dataset.random_map(toys.example).batch(2)
    train(tmp_path, dataset, max_steps=3, save_steps=3)
    computed.clear()
    train(tmp_path, dataset, tmp_path / "checkpoint-3", max_steps=4)
    assert min(computed) == 6


def test_a_map_style_dataset_is_batched_as_the_arguments_say(tmp_path):
    def run(**arguments):
        settings = {"per_device_train_batch_size": 3, "num_train_epochs": 1, "save_strategy": "no"}
        extras = {"eval_dataset": EXAMPLES}
        return train(tmp_path, EXAMPLES, extras=extras, **settings, **arguments)

    trainer = run()
    assert list(map(len, trainer.model.seen)) == [3, 3, 1]
    assert sorted(toys.flat(trainer.model.seen)) == list(range(7))
    assert trainer.evaluate()["eval_loss"] > 0
    assert run().model.seen == trainer.model.seen != run(data_seed=1).model.seen
    in_order = run(train_sampling_strategy="sequential", dataloader_drop_last=True)
    assert in_order.model.seen == [[0, 1, 2], [3, 4, 5]]


def test_a_real_model_and_collator_train_as_in_the_stock_trainer(small_address, tmp_path):
    class Both(feedline.huggingface.Trainer, transformers.Seq2SeqTrainer):
        pass

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token = tokenizer.eos_token
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 2, "save_strategy": "no"}

    def weights(kind, **extras):
        torch.manual_seed(0)
        # Dropout would differ, since a DataLoader draws from the trainer's generator.
        no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, **no_dropout)
        model = transformers.GPT2LMHeadModel(config)
        args = transformers.Seq2SeqTrainingArguments(
            str(tmp_path), train_sampling_strategy="sequential", use_cpu=True, **settings
        )
        examples = [{**tokenizer("a word " * n), "source": "test"} for n in range(1, 6)]
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        assert kind(model, args, collator, examples, **extras).train().global_step == 3
        return model.lm_head.weight

    served = weights(Both, loader_options={"address": small_address})
    assert torch.equal(served, weights(transformers.Seq2SeqTrainer))


def test_a_checkpoint_without_a_position_needs_ignore_data_skip(tmp_path):
    dataset, checkpoint = toys.batches("indexed", 3), tmp_path / "checkpoint-4"
    train(tmp_path, dataset, max_steps=4, save_steps=4)
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["feedline"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(fl.StateError, match="Set ignore_data_skip=True"):
        train(tmp_path, dataset, checkpoint, max_steps=6)
    resumed = train(tmp_path, dataset, checkpoint, max_steps=6, ignore_data_skip=True)
    assert resumed.model.seen == toys.epochs(dataset, 2)[1][:2]


def test_mistakes_are_named(tmp_path):
    dataset = toys.batches("indexed")
    with pytest.raises(TypeError, match=r"list\(pipeline\)"):
        new_trainer(tmp_path, dataset, INLINE, extras={"eval_dataset": {"a": dataset}})
    trainer = new_trainer(tmp_path, dataset, INLINE)
    with pytest.raises(TypeError, match=r"list\(pipeline\)"):
        trainer.predict(dataset)
    trainer.model._tp_size = 2
    with pytest.raises(ValueError, match="data-parallel group"):
        trainer.get_train_dataloader()
    with pytest.raises(ValueError, match="bucket_by_sequence_length"):
        train(tmp_path, EXAMPLES, train_sampling_strategy="group_by_length")
    with pytest.raises(ValueError, match="needs a train_dataset"):
        train(tmp_path, None)


def test_a_trainer_without_the_overridden_methods_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_init_training_state")
    monkeypatch.delitem(sys.modules, "feedline.huggingface")
    with pytest.raises(ImportError, match="has no _init_training_state"):
        importlib.import_module("feedline.huggingface")
