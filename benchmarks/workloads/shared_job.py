"""Trainers that all want the same CPU-bound data, as in a hyperparameter sweep."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Barrier

import numpy as np

import photos
from measure import CPU, MEMORY, Loader, peak_memory
from systems import WORKERS, dataloader, feedline
from workload import Figures, Row, Target, Workload, beats_best_peer
from workloads import jpeg

TRAINERS = 4
CALLS = "calls per element"

Decode = Callable[[int], np.ndarray]
Open = Callable[[Decode, int], Loader]
"""Opens the loader of the trainer with this number."""

# A DataLoader with a quarter of the cores delivers only a few batches a second.
meter = replace(jpeg.meter, window_seconds=5)


def logged_decode(log: Path, files: list[str], index: int) -> np.ndarray:
    with log.open("a") as calls:  # Short appends from several processes do not mix.
        calls.write(f"{index}\n")
    return photos.decode_nth(files, index)


def train(open_loader: Open, decode: Decode, barrier: Barrier, trainer: int) -> Figures:
    # The barriers keep the windows together: a trainer that ran alone would look faster.
    try:
        with open_loader(decode, trainer) as loader:
            batches = iter(loader)
            next(batches)
            barrier.wait()
            figures = meter.rate(batches) | peak_memory(batches)
            barrier.wait()
            return figures
    except BaseException:
        barrier.abort()
        raise


def sweep(open_loader: Open) -> Figures:
    log = Path("calls").resolve()
    decode = partial(logged_decode, log, photos.paths())
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(TRAINERS, context) as pool:
        trainer = partial(train, open_loader, decode, manager.Barrier(TRAINERS))
        results = list(pool.map(trainer, range(TRAINERS)))
    calls = log.read_text().split()
    return {
        meter.unit: sum(result[meter.unit] for result in results),
        CPU: sum(result[CPU] for result in results),
        MEMORY: max(result[MEMORY] for result in results),
        CALLS: len(calls) / len(set(calls)),
    }


def confine_to_worker_cores() -> None:
    """On a larger machine, four DataLoaders would otherwise use more cores than one shared job."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])


def open_shared_job(address: str, decode: Decode, trainer: int) -> Loader:
    dataset = feedline.pipeline(decode, photos.BATCH_SIZE)
    return dataset.distribute(address, job_name="sweep", trainer_id=f"trainer-{trainer}")


def open_dataloader(decode: Decode, trainer: int) -> Loader:
    # One worker each already fills the cores. Two are no faster, and take more memory.
    return dataloader.loader(decode, photos.BATCH_SIZE, workers=1)


def with_feedline() -> Figures:
    confine_to_worker_cores()
    with feedline.cluster() as address:
        return sweep(partial(open_shared_job, address))


def with_dataloader() -> Figures:
    confine_to_worker_cores()
    return sweep(open_dataloader)


WORKLOADS = [
    Workload(
        "shared-job",
        "four trainers reading the same JPEGs on two cores; rate and CPU are their totals",
        rows=[Row("feedline", with_feedline), Row("dataloader", with_dataloader)],
        targets=[
            beats_best_peer(meter.unit, 3.5),
            Target(CALLS, lambda medians: medians["feedline"][CALLS], at_most=1.05),
        ],
    )
]
