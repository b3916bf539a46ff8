import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(3, 1)
        self.seen, self.places, self.validated = [], [], []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch["ids"].tolist())
        self.places.append((self.current_epoch, batch_idx))
        return (self.linear(batch["x"]) - batch["labels"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def new_trainer(**flags):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator="cpu", **{**dict.fromkeys(quiet, False), **flags})
