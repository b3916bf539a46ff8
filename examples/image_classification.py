"""Image classification on several ranks, with validation that counts each image once.

    torchrun --nproc-per-node 2 examples/image_classification.py FOLDER

FOLDER holds train/CLASS/*.jpg and val/CLASS/*.jpg.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

import feedline as fl
import feedline.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--size", type=int, default=64)
args = parser.parse_args()

labels = {path.name: i for i, path in enumerate(sorted((args.folder / "train").iterdir()))}


def decode(path: str) -> tuple[np.ndarray, int]:
    image = Image.open(path).convert("RGB").resize((args.size, args.size))
    return np.asarray(image), labels[Path(path).parent.name]


def flip(example: tuple[np.ndarray, int], rng: np.random.Generator) -> tuple[np.ndarray, int]:
    pixels, label = example
    return pixels[:, ::-1] if rng.random() < 0.5 else pixels, label


train = (
    fl.Dataset.list_files(args.folder / "train/*/*.jpg")
    .shuffle()
    .map(decode)
    .random_map(flip)
    .batch(args.batch_size, drop_remainder=True)
)
validation = fl.Dataset.list_files(args.folder / "val/*/*.jpg").map(decode).batch(args.batch_size)

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", dist.get_node_local_rank())
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

# Training needs equal steps on every rank; validation needs every image, and none twice.
train_loader = feedline.torch.distribute(train, device=device, last_step="drop")
validation_loader = feedline.torch.distribute(validation, device=device, last_step="uneven")

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 32, 5, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, len(labels)),
).to(device)
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def scaled(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


for epoch in range(args.epochs):
    model.train()
    for pixels, targets in train_loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(scaled(pixels)), targets).backward()
        optimizer.step()

    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    with torch.no_grad():
        for pixels, targets in validation_loader:
            # Not through `parallel`, which may wait for a rank that has had its last batch.
            counts[0] += (model(scaled(pixels)).argmax(1) == targets).sum()
            counts[1] += len(targets)
    dist.all_reduce(counts)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: {counts[0]} of {counts[1]} correct")

dist.destroy_process_group()
