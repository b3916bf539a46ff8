"""The methods of `Dataset` that start from files."""

import reprlib
from collections.abc import Iterable
from typing import Self

from feedline.pipeline import checks
from feedline.pipeline.epochs import Epochs
from feedline.pipeline.paths import Listing, Pattern, StorageOptions, find_files
from feedline.pipeline.readers.delimited import Csv
from feedline.pipeline.readers.format import MAX_RECORD_BYTES, Format
from feedline.pipeline.readers.parquet import Parquet
from feedline.pipeline.readers.reader import reader
from feedline.pipeline.readers.tar import Tar
from feedline.pipeline.readers.text import JsonLines, Text
from feedline.pipeline.readers.tfrecord import TfRecord


class FileSources(Epochs):
    """Each takes local paths or fsspec URLs, as one pattern or several.

    `shuffle` permutes the pieces of the files in each epoch. `storage_options` go to fsspec.
    `compression` is "gzip", "zstd" or None; by default the file's extension says which.
    """

    @classmethod
    def list_files(cls, pattern: Pattern, *, storage_options: StorageOptions = None) -> Self:
        """The sorted absolute paths or URLs that match one pattern or several. None is an error.

        >>> import os, pathlib
        >>> pathlib.Path("a.jpg").touch()
        >>> list(Dataset.list_files("**/*.jpg").map(os.path.basename))
        ['a.jpg']
        """
        return cls(Listing.of(pattern, storage_options))

    @classmethod
    def from_text(
        cls,
        pattern: Pattern,
        *,
        shuffle: bool = False,
        storage_options: StorageOptions = None,
        keep_blank_lines: bool = False,
        encoding: str = "utf-8",
        compression: str | None = "auto",
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> Self:
        """Each line that is not blank, without its line break.

        >>> with open("book.txt", "w") as file:
        ...     print("one", "", "two", sep="\\n", file=file)
        >>> list(Dataset.from_text("*.txt"))
        ['one', 'two']
        """
        form = Text(compression, max_record_bytes, encoding, bool(keep_blank_lines))
        return cls._read(form, pattern, shuffle, storage_options)

    @classmethod
    def from_jsonl(
        cls,
        pattern: Pattern,
        *,
        shuffle: bool = False,
        storage_options: StorageOptions = None,
        encoding: str = "utf-8",
        compression: str | None = "auto",
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> Self:
        """The JSON value on each line.

        >>> with open("rows.jsonl", "w") as file:
        ...     print('{"text": "one"}', file=file)
        >>> list(Dataset.from_jsonl("*.jsonl"))
        [{'text': 'one'}]
        """
        form = JsonLines(compression, max_record_bytes, encoding)
        return cls._read(form, pattern, shuffle, storage_options)

    @classmethod
    def from_csv(
        cls,
        pattern: Pattern,
        *,
        shuffle: bool = False,
        storage_options: StorageOptions = None,
        delimiter: str | None = None,
        quotechar: str | None = '"',
        column_names: Iterable[str] | None = None,
        skip_lines: int = 0,
        quoted_newlines: bool = True,
        encoding: str = "utf-8",
        compression: str | None = "auto",
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> Self:
        """A dict of strings for each row, named by the header, or by `column_names` if none.

        The delimiter is the comma, semicolon, tab or bar that divides the header. `skip_lines`
        come before the header. `quoted_newlines=False` promises that no field holds a line break,
        which lets remote and very large files be cut into pieces.

        >>> with open("labels.csv", "w") as file:
        ...     print("path;label", "a.jpg;0", sep="\\n", file=file)
        >>> list(Dataset.from_csv("labels.csv"))
        [{'path': 'a.jpg', 'label': '0'}]
        """
        names = _names("column_names", column_names)
        dialect = delimiter, quotechar, names, skip_lines, bool(quoted_newlines)
        form = Csv(compression, max_record_bytes, encoding, *dialect)
        return cls._read(form, pattern, shuffle, storage_options)

    @classmethod
    def from_parquet(
        cls,
        pattern: Pattern,
        *,
        shuffle: bool = False,
        storage_options: StorageOptions = None,
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
        compression: str | None = "auto",
    ) -> Self:
        """A dict of Python values for each row. Only `columns` are read, if they are given.

        With `batch_size` it gives dicts of columns directly, which is quicker than `batch` and
        keeps the file's number types. The last batch of each row group may be short.

        >>> import pyarrow.parquet
        >>> pyarrow.parquet.write_table(pyarrow.table({"user": [7], "item": [3]}), "a.parquet")
        >>> list(Dataset.from_parquet("*.parquet", columns=["user"]))
        [{'user': 7}]
        """
        size = checks.optional_integer("batch_size", batch_size, 1)
        form = Parquet(compression, _names("columns", columns), size)
        return cls._read(form, pattern, shuffle, storage_options)

    @classmethod
    def from_tar(
        cls,
        pattern: Pattern,
        *,
        shuffle: bool = False,
        storage_options: StorageOptions = None,
        compression: str | None = "auto",
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> Self:
        """WebDataset samples: `a.jpg` and `a.cls` give `{"__key__": "a", "jpg": ..., "cls": ...}`.

        >>> import tarfile
        >>> with tarfile.open("shard.tar", "w") as tar:
        ...     tar.addfile(tarfile.TarInfo("a.jpg"))
        >>> list(Dataset.from_tar("*.tar"))
        [{'__key__': 'a', 'jpg': b''}]
        """
        return cls._read(Tar(compression, max_record_bytes), pattern, shuffle, storage_options)

    @classmethod
    def from_tfrecord(
        cls,
        pattern: Pattern,
        *,
        shuffle: bool = False,
        storage_options: StorageOptions = None,
        compression: str | None = "auto",
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> Self:
        """The bytes of each record, with both its checksums verified.

        >>> with open("train-0", "wb") as file:  # One record, of no bytes.
        ...     _ = file.write(bytes.fromhex("0000000000000000 29039807 d8ea82a2"))
        >>> list(Dataset.from_tfrecord("train-*"))
        [b'']
        """
        return cls._read(TfRecord(compression, max_record_bytes), pattern, shuffle, storage_options)

    @classmethod
    def _read(cls, form: Format, pattern: Pattern, shuffle: bool, options: StorageOptions) -> Self:
        return cls(reader(find_files(pattern, options), form, bool(shuffle)))


def _names(argument: str, given: Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{argument} must be a list of one name or more, not {reprlib.repr(given)}."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} holds a name twice: {reprlib.repr(names)}.")
    return tuple(map(str, names))
