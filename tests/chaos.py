"""Injects a seeded schedule of faults into a real cluster while consumers of every kind read it.

Every epoch that a consumer completes is compared with the inline run. `./run chaos --help`.
"""

import argparse
import contextlib
import functools
import logging
import os
import random
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import psutil
from harness import Cluster, signal_tree, tree, wait_until

from feedline import Dataset
from feedline.transport import credentials

HANG_SECONDS = 60
FAULTS = {
    "kill executor": 30,
    "kill worker": 15,
    "drain worker": 10,
    "join worker": 10,
    "restart dispatcher": 13,
    "stop executor": 8,
    "stop worker": 7,
    "stop dispatcher": 7,
}
LONG_STOP_SHARE = 0.05
"""Of the stops, those that last until the process has been given up for dead."""


def pipelines():
    def load(i):
        time.sleep(0.002)
        return {"id": i, "pixels": np.full(70_000 if i % 16 == 0 else 9, i % 251, np.uint8)}

    def records(file):
        yield from range(100 * file, 100 * file + 3 + file * 7 % 23)

    indexed = (
        Dataset.range(150)
        .shuffle()
        .random_map(lambda i, rng: i + 1000 * int(rng.integers(9)))
        .map(load)
    )
    files = Dataset.range(12).shuffle().interleave(records, 2).map(lambda i: i // (i % 37 != 5))
    mixed = Dataset.sample_from_datasets(
        [files.ignore_errors(log_warning=False), Dataset.range(-30, 0)]
    )
    windows = (
        mixed.map(load).shuffle(8).group_by_window(lambda row: row["id"] % 3, lambda _, w: w, 4)
    )
    return {"indexed": indexed, "stream": windows.batch(3, collate_fn=list).unbatch()}


def summary(row):
    assert (row["pixels"] == row["id"] % 251).all()
    return row["id"], len(row["pixels"])


def options_for(kind):
    return {"lanes": 3, "block_length": 1} if kind == "stream" else {}


@functools.lru_cache(maxsize=256)
def oracle(kind, epoch):
    with pipelines()[kind].distribute("inline", **options_for(kind)) as loader:
        loader.set_epoch(epoch)
        return list(map(summary, loader))


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    epochs: Counter = field(default_factory=Counter)
    longest_wait: float = 0


class Consumers:
    """For each kind of pipeline: two ranks, two trainers and two consumers of a queue."""

    def __init__(self, address, report):
        self._address = address
        self._report = report
        self._stopping = False
        self._queued = defaultdict(list)
        self._heard = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(12)
        self._running = []
        for kind in pipelines():
            for mode in ("ranks", "broadcast", "queue"):
                self._report.epochs[kind, mode] = 0
                pace = threading.Barrier(2)
                self._running += [
                    self._threads.submit(self._consume, kind, mode, i, pace) for i in range(2)
                ]

    def _consume(self, kind, mode, index, pace):
        own = {
            "ranks": {"consumer_index": index, "num_consumers": 2, "last_step": "uneven"},
            "broadcast": {"trainer_id": index},
            "queue": {},
        }[mode]
        carrier = ("shm", "grpc", "tcp")[(len(mode) + index) % 3]
        options = {
            "job_name": f"{kind} {mode}",
            "data_transfer_protocol": carrier,
            **options_for(kind),
            **own,
        }
        name = (kind, mode, index)
        try:
            with pipelines()[kind].distribute(self._address, **options) as loader:
                while not self._stopping:
                    epoch, found = loader.epoch, []
                    self._heard[name] = time.monotonic()
                    for row in loader:
                        self._heard[name] = time.monotonic()
                        found.append(summary(row))
                    del self._heard[name]
                    self._compare(kind, mode, index, epoch, found)
                    pace.wait()
        except threading.BrokenBarrierError:
            pass
        finally:
            pace.abort()

    def _compare(self, kind, mode, index, epoch, found):
        with self._lock:
            expected = oracle(kind, epoch)
            if mode == "queue":
                self._queued[kind, epoch].append(found)
                if len(self._queued[kind, epoch]) < 2:
                    return
                found = sorted(row for part in self._queued.pop((kind, epoch)) for row in part)
                expected = sorted(expected)
            assert found == (expected[index::2] if mode == "ranks" else expected), (
                kind,
                mode,
                epoch,
            )
            self._report.epochs[kind, mode] += 1

    def check(self):
        for future in self._running:
            if future.done():
                future.result()
        for name, heard in self._heard.copy().items():
            self._report.longest_wait = max(self._report.longest_wait, time.monotonic() - heard)
            assert time.monotonic() - heard < HANG_SECONDS, f"{name} hangs"
        return all(future.done() for future in self._running)

    def finish(self):
        wait_until(lambda: self.check() or min(self._report.epochs.values()), 2 * HANG_SECONDS)
        self._stopping = True
        wait_until(self.check, 2 * HANG_SECONDS)


class Saboteur:
    def __init__(self, cluster, seed, long_stops):
        self._cluster = cluster
        self._random = random.Random(seed)
        self._long_stops = long_stops
        self._workers = cluster.start(workers=2, processes=2)
        self._thaws = []

    def strike(self):
        (fault,) = self._random.choices(list(FAULTS), list(FAULTS.values()))
        worker = self._random.choice(self._workers)
        pick, long, short = (
            self._random.random(),
            self._random.random(),
            self._random.uniform(0.1, 1.5),
        )
        seconds = 16 if self._long_stops and long < LONG_STOP_SHARE else short
        # A worker that was just started or hit may have no executor at the moment.
        self.thaw(everything=len(tree(worker.pid)) < 2)
        executors = wait_until(lambda: tree(worker.pid)[1:])
        executor = executors[int(pick * len(executors))].pid
        if fault == "kill executor":
            signal_tree(executor, signal.SIGKILL)
        elif fault == "restart dispatcher":
            self._cluster.kill_dispatcher()
            self._cluster.start_dispatcher(wait=False)
        elif fault.startswith("stop"):
            pid = {
                "executor": executor,
                "worker": worker.pid,
                "dispatcher": self._cluster.dispatcher.pid,
            }[fault[5:]]
            self._thaws.append((time.monotonic() + seconds, tree(pid)))
            signal_tree(pid, signal.SIGSTOP)
        else:
            self._replace(worker, fault)
        return fault + " for long" * (fault.startswith("stop") and seconds != short)

    def _replace(self, worker, fault):
        if fault != "join worker" or len(self._workers) > 2:
            self._workers.remove(worker)
            worker.send_signal(signal.SIGKILL if fault == "kill worker" else signal.SIGTERM)
        if fault == "join worker" or len(self._workers) < 2:
            self._workers.append(self._cluster.start_worker(wait=False))

    def thaw(self, everything=False):
        for due, processes in self._thaws.copy():
            if everything or time.monotonic() > due:
                self._thaws.remove((due, processes))
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.resume()


def run(folder, faults, seed, interval=0.5, long_stops=False, progress=lambda report: None):
    report = Report()
    with Cluster(folder) as cluster:
        saboteur = Saboteur(cluster, seed, long_stops)
        consumers = Consumers(cluster.address, report)
        for _ in range(faults):
            time.sleep(interval)
            report.faults[saboteur.strike()] += 1
            consumers.check()
            progress(report)
        saboteur.thaw(everything=True)
        consumers.finish()
    for log in cluster.folder.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interval", type=float, default=0.7, help="seconds between faults")
    args = parser.parse_args()

    def progress(report):
        if report.faults.total() % 50 == 0:
            print(
                f"{report.faults.total()} faults, {report.epochs.total()} epochs identical",
                flush=True,
            )

    logging.getLogger("feedline").setLevel(logging.ERROR)  # Every outage would log its waits.
    folder = tempfile.mkdtemp(prefix="feedline-chaos-")
    print(f"The logs are in {folder}")
    os.environ["FEEDLINE_CREDENTIALS"] = f"{folder}/cluster.pem"
    credentials.load_or_create()
    try:
        report = run(folder, args.faults, args.seed, args.interval, True, progress)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # Consumers that hang would keep the process alive.
    print(f"Faults: {dict(report.faults)}\nIdentical epochs: {dict(report.epochs)}")
    print(
        f"The longest wait for one element, across overlapping faults: {report.longest_wait:.1f} s"
    )


if __name__ == "__main__":
    main()
