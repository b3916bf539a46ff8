"""A page that an executor writes and its supervisor reads after a crash: what was running."""

import mmap
import struct
import tempfile

LOADING = 1
"""In place of a call of user code: the pipeline is being loaded."""

_LAYOUT = struct.Struct("Q256p")


class Breadcrumb:
    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.truncate(_LAYOUT.size)
            descriptor = self._file.fileno()
        self.descriptor = descriptor
        self._page = mmap.mmap(descriptor, _LAYOUT.size)

    def drop(self, job: str, call: int) -> None:
        """A call of 0 says that nothing is under suspicion."""
        _LAYOUT.pack_into(self._page, 0, call, job.encode())

    def pick_up(self) -> tuple[str, int]:
        call, job = _LAYOUT.unpack_from(self._page)
        self._page.close()
        self._file.close()
        return job.decode(errors="replace"), call
