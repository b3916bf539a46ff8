"""Temporary folders for users' code. A lock shows that a folder's executor still lives."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

_PREFIX = "feedline-code-"


class Folder:
    def __init__(self) -> None:
        draft = Path(tempfile.mkdtemp(prefix="feedline-new-"))
        lock = os.open(draft, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Where locks do not work, nothing is swept either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        self.path = draft.rename(draft.with_name(draft.name.replace("feedline-new-", _PREFIX)))
        weakref.finalize(self, _remove, self.path, lock)


def _remove(path: Path, lock: int) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


def sweep() -> None:
    """Removes the folders of executors that have ended."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path, ignore_errors=True)
            finally:
                os.close(lock)
