"""Synchronous ranks on sequences of very different lengths.

A step takes as long as the longest sequence of any rank needs, so training speed is in proportion
to the share of step time that goes to real tokens. That share is computed from the batches that
the ranks' loaders deliver, and does not depend on the machine.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import numpy as np

from systems import feedline
from workload import Figures, Medians, Row, Target, Workload, ratio

RANKS = 8
BATCH_SIZE = 16
SEQUENCES = 100_000
MAX_LENGTH = 2048
BOUNDARIES = [32, 64, 128, 256, 512, 1024]
USEFUL = "step time on tokens %"
BEST = "best possible %"


def long_tailed_lengths() -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(mean=4.5, sigma=1, size=SEQUENCES)
    return lengths.astype(int).clip(1, MAX_LENGTH)


def make_tokens(length: int) -> np.ndarray:
    return np.ones(length, np.int16)


def useful_percent(steps: Iterable[np.ndarray]) -> float:
    """Each step is given as the lengths of its sequences, on all ranks."""
    tokens, longest = np.sum([(lengths.sum(), lengths.max()) for lengths in steps], axis=0)
    return float(100 * tokens / (longest * RANKS * BATCH_SIZE))


def lengths_in(batches: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.count_nonzero(batch, axis=1) for batch in batches])


def best_possible(lengths: np.ndarray) -> float:
    """Steps cut from the whole of the data sorted by length, which no streaming order can beat."""
    step_size = RANKS * BATCH_SIZE
    return useful_percent(np.split(np.sort(lengths)[::-1], range(step_size, SEQUENCES, step_size)))


def read(batches_per_step: int) -> Figures:
    lengths = long_tailed_lengths()
    sequences = feedline.dataset_class().from_tensor_slices(lengths).map(make_tokens)
    dataset = sequences.bucket_by_sequence_length(
        len, BOUNDARIES, [BATCH_SIZE] * (len(BOUNDARIES) + 1), batches_per_step=batches_per_step
    )
    options = {"job_name": "ranks", "num_consumers": RANKS, "last_step": "drop"}
    with feedline.cluster() as address, ExitStack() as stack:
        loaders = [
            stack.enter_context(dataset.distribute(address, consumer_index=rank, **options))
            for rank in range(RANKS)
        ]
        useful = useful_percent(lengths_in(step) for step in zip(*loaders, strict=True))
    return {USEFUL: useful, BEST: best_possible(lengths)}


def best_possible_gain(medians: Medians) -> float:
    uncoordinated = medians["feedline uncoordinated"]
    return uncoordinated[BEST] / uncoordinated[USEFUL]


WORKLOADS = [
    Workload(
        "coordinated-reads",
        "8 ranks on long-tailed lengths; a step lasts as long as its longest sequence",
        rows=[
            Row("feedline", lambda: read(batches_per_step=RANKS)),
            Row("feedline", lambda: read(batches_per_step=1), "uncoordinated"),
        ],
        targets=[
            Target("gain in training speed", ratio(USEFUL, "feedline", "feedline uncoordinated")),
            Target("best possible gain", best_possible_gain),
        ],
    )
]
