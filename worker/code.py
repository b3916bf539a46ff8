"""One version of a user's modules. An executor swaps versions as it turns from job to job."""

import contextlib
import importlib.machinery
import io
import os
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from feedline.pipeline import per_process
from feedline.transport.modules import MAX_CODE_BYTES, MAX_CODE_FILES
from feedline.worker.folders import Folder

_active: "Code | None" = None


class Code:
    """Also the finder that imports these modules from their own folder while they are active."""

    def __init__(self, version: str, zipped: bytes, origins: Mapping[str, str]) -> None:
        self._version = version
        self._origins = dict(origins)
        self._modules: dict[str, ModuleType] = {}
        self._shadowed: dict[str, ModuleType] = {}
        self._folder = Folder() if zipped else None
        if self._folder is not None:
            _unpack(zipped, self._folder.path)

    def activate(self) -> None:
        global _active
        if _active is self:
            return
        if _active is not None:
            _active._modules = _take_out(_active._origins)
            sys.modules.update(_active._shadowed)
            sys.meta_path.remove(_active)
        self._shadowed = _take_out(self._origins)
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        _active, per_process.scope = self, self._version

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        origin = self._origins.get(name.partition(".")[0])
        if origin is None or self._folder is None:
            return None
        root = str(self._folder.path)
        spec = importlib.machinery.PathFinder.find_spec(name, path or [root])
        if spec is None:
            return None
        if spec.submodule_search_locations is not None:
            # Compiled modules do not travel, but on this host or a shared disk they are at hand.
            folders = (os.path.join(base, *name.split(".")) for base in (root, origin))
            spec.submodule_search_locations = list(filter(os.path.isdir, folders))
        if spec.origin and spec.origin.startswith(root) and spec.origin.endswith(".py"):
            spec.loader = _Loader(name, spec.origin, origin + spec.origin.removeprefix(root))
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs the source that was sent, and lets the module find the files beside its original."""

    def __init__(self, name: str, path: str, original: str) -> None:
        super().__init__(name, path)
        self._original = original

    def exec_module(self, module: ModuleType) -> None:
        if os.path.exists(self._original):
            module.__file__ = self._original
        super().exec_module(module)


def _take_out(tops: Iterable[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in tops] if tops else []
    return {name: sys.modules.pop(name) for name in names}


def _unpack(zipped: bytes, folder: Path) -> None:
    with contextlib.closing(zipfile.ZipFile(io.BytesIO(zipped))) as archive:
        members = archive.infolist()
        if len(members) > MAX_CODE_FILES or sum(m.file_size for m in members) > MAX_CODE_BYTES:
            raise ValueError(
                f"The modules pass {MAX_CODE_BYTES >> 20} MB or {MAX_CODE_FILES} files."
            )
        for member in members:
            if not (folder / member.filename).resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"The module {member.filename!r} would land outside its folder.")
        archive.extractall(folder)
