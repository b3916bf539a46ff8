"""Dispatchers and workers as child processes, which end with the process that started them."""

import contextlib
import os
import signal
import subprocess
import sys
import weakref

from feedline.pipeline.errors import ServiceError

_STOP_SECONDS = 3


class Children:
    """Runs `feedline` commands until this is closed or collected, or its process dies."""

    def __init__(self) -> None:
        self._started: list[tuple[subprocess.Popen[bytes], int]] = []
        self.close = weakref.finalize(self, _stop, self._started, os.getpid())

    def start(self, *arguments: str, passed: tuple[int, ...] = ()) -> subprocess.Popen[bytes]:
        theirs, ours = os.pipe()
        # Variables such as FEEDLINE_HOST are meant for the user's own dispatchers and workers.
        command = [sys.executable, "-P", "-m", "feedline", *arguments, "--no-environment"]
        child = subprocess.Popen(
            [*command, "--quiet", "--lifeline", str(theirs)],
            stdin=subprocess.DEVNULL,
            pass_fds=(theirs, *passed),
            start_new_session=True,  # Ctrl-C is for the trainer, which may go on after it.
        )
        os.close(theirs)
        self._started.append((child, ours))
        return child

    def start_dispatcher(self, host: str) -> str:
        """Returns its address. It keeps no journal."""
        ours, theirs = os.pipe()
        with open(ours) as pipe:
            flags = ["--host", host, "--port", "0", "--address-file", f"/dev/fd/{theirs}"]
            self.start("dispatcher", *flags, passed=(theirs,))
            os.close(theirs)
            if address := pipe.readline().strip():
                return address
        raise ServiceError("The local dispatcher did not start. Its message is above.")

    def any_ended(self) -> bool:
        return any(child.poll() is not None for child, _ in self._started)


def _stop(children: list[tuple[subprocess.Popen[bytes], int]], pid: int) -> None:
    if os.getpid() != pid:  # A forked child must not stop its parent's cluster.
        return
    for child, lifeline in reversed(children):
        child.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
        child.kill()
        child.wait()
        os.close(lifeline)
