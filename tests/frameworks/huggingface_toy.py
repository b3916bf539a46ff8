import torch
import transformers

import feedline.huggingface


class Model(torch.nn.Module):
    """Its dropout shows whether the trainer's generators were restored, and left alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
        self.seen = []

    def forward(self, ids, x, labels):
        if self.training:
            self.seen.append(ids.tolist())
        return {"loss": (self.linear(x) - labels).square().mean()}


def new_trainer(folder, dataset, loader_options, *, extras=None, **arguments):
    defaults = {"learning_rate": 0.05, "save_steps": 1, "disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments(str(folder), **{**defaults, **arguments})
    return feedline.huggingface.Trainer(
        Model(), args, train_dataset=dataset, loader_options=loader_options, **extras or {}
    )
