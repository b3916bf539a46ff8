"""A Python server in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

Server = AbstractContextManager[None]


@contextmanager
def serve(
    arguments: Sequence[str], until: Callable[[str], bool], **environment: str
) -> Iterator[None]:
    """Runs `python *arguments`, and enters once `until(its output so far)` is true."""
    # A file, because a pipe that nobody drains would block a talkative server.
    with tempfile.NamedTemporaryFile(dir=".") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=log, stderr=log, env=os.environ | environment
        )
        try:
            while not until(output := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(arguments)} exited:\n{output}")
                time.sleep(0.005)
            yield
        finally:
            process.kill()
            process.wait()
