"""A listed file's bytes as a seekable file object, which notices when the file has changed."""

import io
import os
from collections.abc import Callable
from typing import Any

from feedline.pipeline.errors import ServiceError
from feedline.pipeline.readers.store import File

_MOST_AHEAD = 4 << 20
_LEAST_AHEAD = 64 << 10


class Seekable(io.RawIOBase):
    position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position


class Raw(Seekable):
    """Holds no descriptor between reads, so it needs no closing and any number may be open.

    Remote reads run ahead as far as `until`. `check` is called before each request.
    """

    def __init__(self, file: File, until: int, check: Callable[[], None]) -> None:
        self._file = file
        self._until = until
        self._check = check
        self._remote: Any = None
        self._ahead = memoryview(b"")
        self._ahead_start = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = (0, self.position, self._file.size)[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        file = self._file
        view = memoryview(buffer)[: max(0, file.size - self.position)]
        if view:
            read = self._read_local if file.store.local else self._read_remote
            file.store.attempt(f"read {file.name}", lambda: read(view), self._check)
        self.position += len(view)
        return len(view)

    def _read_local(self, view: memoryview) -> None:
        descriptor, count = os.open(self._file.path, os.O_RDONLY), 0
        try:
            while more := os.preadv(descriptor, [view[count:]], self.position + count):
                if (count := count + more) == len(view):
                    break
            self._verify(os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)
        _verify_count(count, len(view))

    def _read_remote(self, view: memoryview) -> None:
        start = self.position - self._ahead_start
        kept = self._ahead[start : start + len(view)] if start >= 0 else b""
        view[: len(kept)] = kept
        if missing := len(view) - len(kept):
            offset = self.position + len(kept)
            count = max(
                missing, _LEAST_AHEAD, min(_MOST_AHEAD, self._until + _LEAST_AHEAD - offset)
            )
            self._ahead = memoryview(self._fetch(offset, min(count, self._file.size - offset)))
            self._ahead_start = offset
            view[len(kept) :] = self._ahead[:missing]

    def _fetch(self, offset: int, count: int) -> bytes:
        remote, self._remote = self._remote, None  # After an error, the next attempt opens it anew.
        if remote is None:
            system = self._file.store.connect()[0]
            system.invalidate_cache(self._file.path)
            remote = system.open(self._file.path, "rb", cache_type="none")
            self._verify(remote.seek(0, os.SEEK_END))
        remote.seek(offset)
        data: bytes = remote.read(count)
        _verify_count(len(data), count)
        self._remote = remote
        return data

    def _verify(self, size: int) -> None:
        if size != self._file.size:
            raise ServiceError(
                f"{self._file.name} has changed: it had {self._file.size} bytes when it was listed "
                f"and has {size} now. Build the dataset again once the file is complete."
            )


def _verify_count(count: int, asked: int) -> None:
    if count != asked:
        raise OSError(f"{count} bytes came instead of {asked}")
