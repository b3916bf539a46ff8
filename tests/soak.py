"""Many short jobs beside a long one. Fails unless every process's resources level off."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from harness import Cluster, outcomes, tree

from feedline import Dataset

ALLOWED_GROWTH = {"MB": 12, "descriptors": 8, "threads": 6}
"""From the middle third of the run to the last."""


def short_job(address, number, folder):
    """Each has its own pipeline, and every tenth its own version of a module."""
    module = Path(folder, "soak_steps.py")
    module.write_text(f"def load(i): return i + {number // 10}")
    dataset = Dataset.range(200 + number % 7).map(lambda i: __import__("soak_steps").load(i))
    dataset = dataset.map(lambda i: np.full(20_000, i + number, np.int32))
    dataset = dataset.filter(lambda a: a[0] % 5).batch(4) if number % 2 else dataset
    options = [
        {},
        {"job_name": f"queue {number}"},
        {"job_name": f"sweep {number}", "trainer_id": "a"},
    ][number % 3]
    carrier = ("shm", "grpc", "tcp", "shm", "shm")[number % 5]
    with dataset.distribute(
        address, py_modules=[module], data_transfer_protocol=carrier, **options
    ) as loader:
        assert outcomes(loader.map(len), None if number % 4 else 5)


def long_job(address, running):
    dataset = Dataset.range(5000).shuffle().filter(bool).map(lambda i: np.full(3000, i)).batch(16)
    options = {"consumer_index": 0, "num_consumers": 1, "max_buffer_bytes": 16 << 20}
    with dataset.distribute(address, job_name="long", **options) as loader:
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            assert (batch == batch[:, :1]).all() and loader.state_dict()
            time.sleep(0.01)
            if not running:
                return loader.epoch
    return None


def measure(processes, journal, samples):
    for name, process in processes.items():
        samples[name, "MB"].append(process.memory_info().rss / 2**20)
        samples[name, "descriptors"].append(process.num_fds())
        samples[name, "threads"].append(process.num_threads())
    samples["journal", "MB"].append(sum(file.stat().st_size for file in journal.iterdir()) / 2**20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    samples, running = defaultdict(list), [True]
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        os.environ["FEEDLINE_CREDENTIALS"] = f"{folder}/cluster.pem"
        cluster.start_dispatcher()
        # The cache and the long job's buffer are small, so filling them is not taken for growth.
        worker = cluster.start_worker("--cache-bytes", 16 << 20, processes=2)
        everyone = [psutil.Process(), *tree(cluster.dispatcher.pid), *tree(worker.pid)]
        processes = dict(
            zip(["trainer", "dispatcher", "supervisor", "executor 1", "executor 2"], everyone)
        )
        long, began = pool.submit(long_job, cluster.address, running), time.monotonic()
        try:
            for number in range(args.jobs):
                short_job(cluster.address, number, folder)
                time.sleep(
                    max(0, began + (number + 1) * args.seconds / args.jobs - time.monotonic())
                )
                measure(processes, Path(folder, "journal"), samples)
        finally:
            running.clear()
        seconds = time.monotonic() - began
        print(f"{args.jobs} jobs beside {long.result()} epochs of a long one, in {seconds:.0f} s.")
    growing = []
    for (name, unit), values in samples.items():
        first, middle, last = (statistics.median(part) for part in np.array_split(values, 3))
        print(f"{name:11} {unit:12} by thirds: {first:7.1f} {middle:7.1f} {last:7.1f}")
        growing += [f"{name} {unit}"] * bool(last - middle > ALLOWED_GROWTH[unit])
    assert not growing, f"still growing: {growing}"


if __name__ == "__main__":
    main()
