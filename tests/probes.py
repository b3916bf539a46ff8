"""Functions for workers to run that let a test see, or hold up, what they do."""

import os
import time
from pathlib import Path


class Tally:
    """Notes each call in a file, and passes the element on."""

    def __init__(self, folder, seconds=0):
        self.path = Path(folder) / "calls"
        self.seconds = seconds
        self.path.touch()

    def __call__(self, element):
        with self.path.open("a") as file:
            file.write(f"{os.getpid()} {element}\n")
        if self.seconds:
            time.sleep(self.seconds)
        return element

    def calls(self):
        return [tuple(map(int, line.split())) for line in self.path.read_text().splitlines()]

    def pids(self):
        return {pid for pid, _ in self.calls()}


def with_pid(element):
    time.sleep(0.002)
    return element, os.getpid()


def stream(dataset):
    return dataset.filter(lambda _: True)


def in_step_order(loaders, steps=None):
    """Reads the ranks in turn from one thread. A failed element is given as None."""
    iterators, elements, end = [iter(loader) for loader in loaders], [], object()
    while steps is None or (steps := steps - 1) >= 0:
        step = []
        for iterator in iterators:
            try:
                step.append(next(iterator, end))
            except ArithmeticError:
                step.append(None)
        elements += [element for element in step if element is not end]
        if all(element is end for element in step):
            break
    return elements
