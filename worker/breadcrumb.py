"""A page that an executor writes and its supervisor reads: what is running, and for whom."""

import math
import mmap
import struct
import tempfile
import time

LOADING = 1
"""In place of a call of user code: the pipeline is being loaded."""

_BUSY = struct.Struct("d")
_CALL = struct.Struct("Q256p")
_SIZE = _BUSY.size + _CALL.size


class Breadcrumb:
    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.truncate(_SIZE)
            descriptor = self._file.fileno()
        self.descriptor = descriptor
        self._page = mmap.mmap(descriptor, _SIZE)

    def drop(self, job: str, call: int) -> None:
        """A call of 0 says that nothing is under suspicion."""
        _CALL.pack_into(self._page, _BUSY.size, call, job.encode())

    def note_consumers(self, present: bool) -> None:
        # pack_into would clear the field first, and the supervisor may be reading it.
        self._page[: _BUSY.size] = _BUSY.pack(math.inf if present else time.monotonic())

    def busy_at(self) -> float:
        """When its last consumer left: infinity while it has one, and 0 before the first."""
        return float(_BUSY.unpack_from(self._page)[0])

    def pick_up(self) -> tuple[str, int]:
        call, job = _CALL.unpack_from(self._page, _BUSY.size)
        self._page.close()
        self._file.close()
        return job.decode(errors="replace"), call
