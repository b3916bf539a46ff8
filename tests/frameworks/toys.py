"""Pipelines whose batches say which records they hold."""

import numpy as np

import feedline as fl


def example(i, rng):
    x = rng.standard_normal(3, dtype=np.float32)
    return {"ids": i, "x": x, "labels": x.sum(keepdims=True)}


def batches(kind, count=6):
    """`count` batches of two, shuffled and randomised in each epoch. A stream has no length."""
    records = fl.Dataset.range(2 * count).shuffle()
    if kind == "stream":
        records = records.filter(lambda i: i >= 0)
    return records.random_map(example).batch(2)


def epochs(dataset, count, **options):
    """The ids in each batch of the first `count` epochs, read without any adapter."""
    with dataset.distribute("inline", **options) as loader:
        return [[batch["ids"].tolist() for batch in loader] for _ in range(count)]


def flat(lists):
    return [item for items in lists for item in items]
