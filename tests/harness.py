"""Real dispatchers and workers as child processes, for tests, the chaos run and the soak."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

import feedline as fl
from feedline import status


def wait_until(condition, seconds=60):
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


_held_ports = []


def free_port():
    """A port below the ephemeral range, which no other test process will be given."""
    for port in range(20000 + os.getpid() % 5000, 32000):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
            continue
        _held_ports.append(claim)
        return port
    raise AssertionError("no free port")


def feedline(*arguments, **options):
    """Runs the command to its end."""
    command = [sys.executable, "-P", "-m", "feedline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


class Cluster:
    """Starts nothing by itself. Everything that it starts ends with it, or with this process."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.dispatcher = None
        self._children = []
        self._lifelines = []
        self._numbers = itertools.count()

    def spawn(self, *arguments, env=None, prefix=(), python=sys.executable):
        theirs, ours = os.pipe()
        command = [*prefix, python, "-P", "-m", "feedline", *arguments, "--lifeline", theirs]
        log = self.folder / f"{arguments[0]}-{next(self._numbers)}.log"
        with log.open("w") as file:
            child = subprocess.Popen(
                list(map(str, command)),
                stdout=file,
                stderr=file,
                env={**os.environ, **(env or {})},
                pass_fds=[theirs],
                cwd=self.folder,
            )
        os.close(theirs)
        child.log = log
        self._children.append(child)
        self._lifelines.append(ours)
        return child

    def start_dispatcher(self, journal="journal", wait=True):
        folder = self.folder / journal
        self.dispatcher = self.spawn("dispatcher", "--port", self.port, "--work-dir", folder)
        if wait:
            wait_until(lambda: "ready" in self.dispatcher.log.read_text())
        return self.dispatcher

    def kill_dispatcher(self):
        self.dispatcher.kill()
        self.dispatcher.wait()

    def start_worker(self, *flags, processes=1, wait=True, **options):
        arguments = ["--dispatcher", self.address, "--processes", processes, *flags]
        worker = self.spawn("worker", *arguments, **options)
        if wait:
            self.wait_for(worker)
        return worker

    def wait_for(self, worker):
        wait_until(lambda: "ready" in worker.log.read_text() or worker.poll() is not None)
        assert worker.poll() is None, worker.log.read_text()

    def start(self, workers=1, processes=1):
        """A dispatcher and some workers, all at once. Returns the workers."""
        self.start_dispatcher(wait=False)
        started = [self.start_worker(processes=processes, wait=False) for _ in range(workers)]
        for worker in started:
            self.wait_for(worker)
        return started

    def status(self):
        return status.fetch(self.address, 30)

    def executors(self):
        return [each for worker in self.status()["workers"] for each in worker["executors"]]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for child in self._children:
            if child.poll() is None:
                signal_tree(child.pid, signal.SIGKILL)
            child.wait()
        for lifeline in self._lifelines:
            os.close(lifeline)


def tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def signal_tree(pid, number):
    for process in tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def ranks(dataset, address, count, **options):
    """One loader for each rank."""
    return [
        dataset.distribute(address, consumer_index=index, num_consumers=count, **options)
        for index in range(count)
    ]


def plain(value):
    """The value with arrays as lists, so that == compares it."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def outcomes(source, limit=None):
    """What each `next()` gives, with a failure as ("failed", its message)."""
    iterator, results = iter(source), []
    while len(results) != limit:
        try:
            results.append(plain(next(iterator)))
        except StopIteration:
            break
        except fl.ServiceError:
            raise
        except Exception as error:
            results.append(("failed", str(error)))
    return results
