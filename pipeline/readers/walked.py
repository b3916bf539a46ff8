"""Formats in which only the header of one record says where the next one starts."""

import io
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from feedline.pipeline.readers.compression import DamageError
from feedline.pipeline.readers.format import Limited, Piece, even_cuts
from feedline.pipeline.readers.store import File

_ALWAYS_WALKED = 8


@dataclass(frozen=True)
class Walked(Limited):
    """Searching for a header is unsafe, as a record may hold a file of the same format.

    So local files are cut by walking their headers when the dataset is built, if that is quick.
    """

    max_walked: ClassVar[int]
    """Records, in all the files."""

    @abstractmethod
    def starts(self, opened: io.BufferedReader) -> Iterator[int]:
        """The offset of each record. Raises DamageError where the headers are unsound."""

    def cuts(self, files: Sequence[File], step: int) -> list[list[int]]:
        total = sum(file.size for file in files)
        return [self._walk(file, step, total) if self.scannable(file) else [] for file in files]

    def _walk(self, file: File, step: int, total: int) -> list[int]:
        wanted, cuts = even_cuts(file.size, step), []
        try:
            for count, offset in enumerate(self.starts(self.open(Piece(file), lambda: None))):
                if count > _ALWAYS_WALKED + self.max_walked * offset / total:
                    return []  # At this rate there are too many.
                if count and wanted and offset >= wanted[0]:
                    cuts.append(offset)
                    wanted = [each for each in wanted if each > offset]
        except DamageError:
            return []
        return cuts
