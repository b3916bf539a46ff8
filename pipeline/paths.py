"""Finding the files that a pattern names, on this machine or by URL."""

import glob
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feedline.pipeline.ops.sources import Files
from feedline.pipeline.readers.store import File, Store, redacted

Pattern = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")


def find_files(pattern: Pattern, storage_options: StorageOptions = None) -> tuple[File, ...]:
    """Sorted by absolute path or URL. `**` matches any depth of folders."""
    single = isinstance(pattern, str | bytes | os.PathLike) or not isinstance(pattern, Iterable)
    patterns: list[Any] = [pattern] if single else list(pattern)  # type: ignore[arg-type]
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    found: dict[str, File] = {}
    for each in patterns:
        if not isinstance(each, str | os.PathLike):
            raise TypeError(f"A pattern must be a path or a URL, not {reprlib.repr(each)}.")
        text = os.fsdecode(each)
        files = _remote(text, storage_options) if _URL.match(text) else _local(text)
        found.update((file.url, file) for file in files)
    if not found:
        raise FileNotFoundError("No file matches an empty list of patterns.")
    return tuple(sorted(found.values(), key=lambda file: file.name))


def _local(pattern: str) -> list[File]:
    path = os.path.expanduser(pattern)
    # A name such as "train[1].txt" is also a pattern, which would not match it.
    matches = [path] if os.path.isfile(path) else glob.glob(path, recursive=True)
    paths = [os.path.abspath(match) for match in matches if os.path.isfile(match)]
    if not paths:
        raise _no_match(path, f" (from {os.getcwd()})", os.path.isdir(path))
    store = Store()
    return [File(each, os.path.getsize(each), store, each) for each in paths]


def _remote(url: str, options: StorageOptions) -> list[File]:
    import fsspec

    for protocol in re.findall(r"(?:^|::)([\w+.-]+)://", url):
        fsspec.get_filesystem_class(protocol)  # Its errors name the package to install.
    store = Store(url, options)
    system, path, entries = store.attempt(
        f"list {redacted(url)}", lambda: _list(store), lambda: None
    )
    # File systems strip the protocol from a path, and some the host, which the URL must keep.
    before, within, after = url.partition(path)
    files = []
    for match, entry in entries.items():
        if entry["type"] == "file" and not match.endswith("/"):
            full = before + match + after if within else system.unstrip_protocol(match)
            if entry["size"] is None:
                raise ValueError(f"The server gives no size for {redacted(full)}. Download it.")
            files.append(File(full, entry["size"], store, match))
    if not files:
        raise _no_match(redacted(url), "", path in entries)
    return files


def _list(store: Store) -> tuple[Any, str, dict[str, Any]]:
    system, path = store.connect()
    system.invalidate_cache()
    try:
        return system, path, system.glob(path, detail=True) or {path: system.info(path)}
    except FileNotFoundError as error:
        # Over HTTP, fsspec calls every failure a missing file.
        cause = error.__cause__
        if cause and "aiohttp" in type(cause).__module__ and getattr(cause, "status", 0) != 404:
            raise cause from None
        return system, path, {}


def _no_match(pattern: str, where: str, is_folder: bool) -> FileNotFoundError:
    advice = f' It is a folder: try "{os.path.join(pattern, "**", "*")}".' * is_folder
    return FileNotFoundError(f"No file matches {pattern!r}{where}.{advice}")


@dataclass(frozen=True, eq=False)
class Listing(Files):
    """Gives URLs whole, so that they can be opened, but pins and names them without credentials."""

    @staticmethod
    def of(pattern: Pattern, storage_options: StorageOptions) -> "Listing":
        return Listing(tuple(file.url for file in find_files(pattern, storage_options)))

    @cached_property
    def files(self) -> str:
        return Files(tuple(map(redacted, self.paths))).files

    def record(self, index: int) -> str:
        return redacted(super().record(index))
