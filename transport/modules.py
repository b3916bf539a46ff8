"""Finds the user's own modules, and packs them to travel with a pipeline.

A module is the user's own unless it is part of Python, of an installed package or of Feedline.
"""

import dis
import functools
import importlib.util
import io
import os
import re
import site
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType

MAX_CODE_BYTES = 256 << 20
MAX_CODE_FILES = 50_000

_IMPORT = re.compile(
    rb"(?:^|[:;])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|(?:\\\r?\n|[^\n#;])+)"
    rb"|(?:import_module|__import__)\(\s*[\"']([\w.]+)",
    re.MULTILINE,
)


def imported_by(code: CodeType) -> Iterator[str]:
    """The modules that a function imports when it runs."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
    if {"import_module", "__import__"}.intersection(code.co_names):
        yield from (constant for constant in code.co_consts if isinstance(constant, str))


@functools.cache
def _installed_folders() -> tuple[Path, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages()]
    return tuple(Path(folder).resolve() for folder in folders)


def _is_installed(path: Path) -> bool:
    named = {"site-packages", "dist-packages"}.intersection(path.parts)
    return bool(named) or any(map(path.resolve().is_relative_to, _installed_folders()))


def _locations(top: str) -> list[Path]:
    """The file of a top-level module, or the folders of a package. Nothing is imported."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    paths = spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
    return [Path(path).absolute() for path in paths]


class Collector:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.origins: dict[str, str] = {}
        self._seen: set[str] = set()
        self._pending: list[str] = []
        self._bytes = 0

    def add_modules(self, names: Iterable[str]) -> None:
        """Adds those that are the user's own, and what they import in turn."""
        self._pending += names
        while self._pending:
            name = self._pending.pop()
            if name not in self._seen and all(part.isidentifier() for part in name.split(".")):
                self._seen.add(name)
                self._add_module(*name.split("."))

    def add_named(self, named: str | os.PathLike[str] | ModuleType) -> None:
        """Adds a module, file or folder that the user named, data files included."""
        name = named.__name__ if isinstance(named, ModuleType) else os.fspath(named)
        exists = not isinstance(named, ModuleType) and os.path.exists(name)
        paths = [Path(name).resolve()] if exists else _locations(name.partition(".")[0])
        if not paths:
            raise FileNotFoundError(f"py_modules names {name!r}, which is no module or path.")
        if paths[0].is_dir() and paths[0] in (Path(entry).resolve() for entry in sys.path):
            paths = [path for path in paths[0].iterdir() if path.stem.isidentifier()]
        for path in paths:
            self.origins[path.name.removesuffix(".py")] = str(path.parent)
            for folder, subfolders, files in os.walk(path):
                subfolders[:] = [s for s in subfolders if s != "__pycache__" and s[0] != "."]
                for file in (file for file in files if file[0] != "."):
                    self._add_file(Path(folder, file), path.parent)
            if path.is_file():
                self._add_file(path, path.parent)
        self.add_modules([])

    def _add_module(self, top: str, *rest: str) -> None:
        if top in ("feedline", "__main__") or top in sys.stdlib_module_names:
            return
        for path in _locations(top):
            if _is_installed(path) or not (path.is_dir() or path.suffix == ".py"):
                continue
            self._add_source(top, path, path)
            inner = path
            for part in rest:
                inner = inner / part
                self._add_source(top, path, inner if inner.is_dir() else inner.with_suffix(".py"))

    def _add_source(self, top: str, root: Path, path: Path) -> None:
        """A folder without `__init__.py` may hold anything, so it is never searched."""
        marker = path / "__init__.py" if path.is_dir() else path
        name = Path(top + root.suffix * root.is_file(), marker.relative_to(root)).as_posix()
        if not marker.is_file() or name in self.files:
            return
        self.origins.setdefault(top, str(root.parent))
        self._store(name, marker)
        if path.is_dir():
            for child in sorted(path.iterdir()):
                if child.suffix == ".py" or (child.is_dir() and not child.is_symlink()):
                    self._add_source(top, root, child)

    def _add_file(self, path: Path, base: Path) -> None:
        if (name := path.relative_to(base).as_posix()) not in self.files and path.is_file():
            self._store(name, path)

    def _store(self, name: str, path: Path) -> None:
        self._bytes += path.stat().st_size
        if self._bytes > MAX_CODE_BYTES or len(self.files) >= MAX_CODE_FILES:
            raise ValueError(
                f"The modules to send pass the limit of {MAX_CODE_BYTES >> 20} MB or "
                f"{MAX_CODE_FILES} files at {path}. Keep data out of py_modules, and install "
                "large packages on the workers."
            )
        self.files[name] = source = path.read_bytes()
        if name.endswith(".py"):
            self._pending += _imported_in(source, name.split("/")[:-1])

    def zipped(self) -> bytes:
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name in sorted(self.files):
                archive.writestr(zipfile.ZipInfo(name), self.files[name], zipfile.ZIP_DEFLATED, 1)
        return file.getvalue() if self.files else b""


def _imported_in(source: bytes, package: list[str]) -> Iterator[str]:
    """A pattern finds a little too much, and is fifty times as fast as parsing a large project."""
    for parent, names, dynamic in _IMPORT.findall(source):
        base = parent.decode()
        if dots := len(base) - len(base.lstrip(".")):
            base = ".".join(filter(None, [*package[: len(package) + 1 - dots], base[dots:]]))
        yield from (base, dynamic.decode())
        for name in re.findall(r"[\w.]+", re.sub(r"#.*|\bas\s+\w+", "", names.decode("latin-1"))):
            yield f"{base}.{name}" if base else name
