"""Finding the files that a pattern names."""

import glob
import os
from collections.abc import Iterable

Pattern = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_files(pattern: Pattern) -> tuple[str, ...]:
    """Sorted absolute paths. `**` matches any depth of folders."""
    patterns = [pattern] if isinstance(pattern, str | os.PathLike) else list(pattern)
    found: set[str] = set()
    for each in patterns:
        path = os.path.expanduser(each)
        # A name such as "train[1].txt" is also a pattern, which would not match it.
        matches = [path] if os.path.isfile(path) else glob.glob(path, recursive=True)
        files = [os.path.abspath(match) for match in matches if os.path.isfile(match)]
        if not files:
            advice = f' It is a folder: try "{os.path.join(path, "**", "*")}".' * os.path.isdir(
                path
            )
            raise FileNotFoundError(f"No file matches {path!r} (from {os.getcwd()}).{advice}")
        found.update(files)
    if not found:
        raise FileNotFoundError("No file matches an empty list of patterns.")
    return tuple(sorted(found))
