"""A sweep over learning rates. Each trial reads every batch, and each batch is computed once.

    python examples/sweep.py 0.001 0.01 0.1

It needs scikit-learn, for the digits.
"""

import multiprocessing
import sys
from threading import Barrier

import numpy as np
import torch
from torch import nn

import feedline as fl
import feedline.torch

STEPS = 200


def augment(example: tuple[np.ndarray, int], rng: np.random.Generator) -> tuple[np.ndarray, int]:
    pixels, label = example
    return (pixels / 16 + rng.normal(0, 0.1, pixels.shape)).astype(np.float32), label


def trial(address: str, number: int, rate: float, all_done: Barrier) -> None:
    torch.manual_seed(0)
    model = nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    with fl.from_dataset_id(address, "digits", job_name="sweep", trainer_id=number) as loader:
        for pixels, labels in loader.map(feedline.torch.to_tensors):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
            optimizer.step()
        all_done.wait(timeout=600)  # The job, and its cache, last only while it has a consumer.
        cached = loader.stats()["cache_hits"]
    print(f"rate {rate}: loss {loss:.4f}, {cached} of {STEPS} batches from the cache\n", end="")


def main() -> None:
    from sklearn.datasets import load_digits  # The trials need neither this nor the pipeline.

    rates = list(map(float, sys.argv[1:])) or [0.001, 0.01, 0.1]
    digits = fl.Dataset.from_tensor_slices(load_digits(return_X_y=True))
    batches = digits.shuffle().repeat().random_map(augment).batch(32).take(STEPS)
    context = multiprocessing.get_context("spawn")
    all_done = context.Barrier(len(rates))
    with fl.LocalCluster(workers=2) as cluster:
        fl.register_dataset(cluster.address, batches, "digits")
        trials = [
            context.Process(target=trial, args=(cluster.address, number, rate, all_done))
            for number, rate in enumerate(rates)
        ]
        for process in trials:
            process.start()
        for process in trials:
            process.join()
    sys.exit(any(process.exitcode for process in trials))


if __name__ == "__main__":
    main()
