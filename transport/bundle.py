"""A pipeline as bytes: its pickle, and the user's own modules that it needs."""

import dataclasses
import functools
import io
import json
import os
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import xxhash

from feedline.pipeline import trees
from feedline.pipeline.op import Op, walk
from feedline.pipeline.planner import Plan
from feedline.protos.dispatcher_pb2 import DatasetInfo, DatasetPart
from feedline.protos.executor_pb2 import Bundle
from feedline.transport import modules
from feedline.transport.channels import PART_BYTES
from feedline.transport.fingerprint import captured_by, fingerprint, is_importable
from feedline.transport.limits import MAX_PIPELINE_BYTES

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

Named = str | os.PathLike[str] | types.ModuleType
_MAX_BLAME_DEPTH = 8


@dataclass(frozen=True)
class Packed:
    info: DatasetInfo
    data: bytes | None = None
    """None for a dataset that is known only by its id."""

    def parts(self) -> Iterator[DatasetPart]:
        yield DatasetPart(info=self.info)
        data = self.data or b""
        for start in range(0, len(data), PART_BYTES):
            yield DatasetPart(data=data[start : start + PART_BYTES])


def pack(op: Op, plan: Plan, py_modules: Iterable[Named], *, comparable: bool) -> Packed:
    """`comparable` if other processes must be able to tell that they have the same pipeline."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(op)
    except Exception as error:
        raise _unpicklable(op, error) from error
    if file.tell() > MAX_PIPELINE_BYTES:
        raise ValueError(
            f"The pipeline pickles to {file.tell() >> 20} MB, over the limit of "
            f"{MAX_PIPELINE_BYTES >> 20} MB. Leave the data in files, and load large objects "
            "with per_process."
        )
    code = modules.Collector()
    for named in py_modules:
        code.add_named(named)
    code.add_modules(pickler.modules)
    bundle = Bundle(
        python=PYTHON, pickle=file.getvalue(), modules=code.zipped(), origins=code.origins
    )
    data = bundle.SerializeToString(deterministic=True)
    digest = xxhash.xxh3_128_hexdigest(data)
    return Packed(
        DatasetInfo(
            id=digest,
            digest=digest,
            fingerprint=fingerprint([op, code.files]) if comparable else digest,
            plan=json.dumps(dataclasses.asdict(plan)),
        ),
        data,
    )


def plan_in(info: DatasetInfo) -> Plan:
    return Plan(**json.loads(info.plan))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes every module that unpickling, or running what was unpickled, will import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, types.CodeType):
            self.modules.update(modules.imported_by(value))
        elif isinstance(value, types.FunctionType | type):
            relative = getattr(value, "__globals__", {}).get("__package__")
            self.modules.add(str(value.__module__) if is_importable(value) else relative or "")
        elif callable(value) and isinstance(getattr(value, "__module__", None), str):
            self.modules.add(value.__module__)  # Such as a cached function, pickled by name.
        return super().reducer_override(value)


def _unpicklable(root: Op, error: Exception) -> Exception:
    for op in walk(root):
        for field in dataclasses.fields(op):  # type: ignore[arg-type]
            value = getattr(op, field.name)
            if field.name not in ("input", "branches") and not _pickles(value):
                path, culprit = _blame(value, 0)
                what = f"uses `{path.lstrip('.')}`, a" if path else "is given a"
                return pickle.PicklingError(
                    f"{op.label} {what} {type(culprit).__name__} that cannot be sent to workers "
                    f"({error}). Build it there with fl.per_process(factory)."
                )
    return pickle.PicklingError(f"The pipeline cannot be sent to workers: {error}")


def _pickles(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _blame(value: Any, depth: int) -> tuple[str, Any]:
    """The innermost part that does not pickle, and the way to it."""
    parts: Iterable[tuple[str, Any]]
    if isinstance(value, types.FunctionType):
        parts = ((f".{name}", part) for name, part in captured_by(value))
    elif isinstance(value, types.MethodType):
        parts = [(".self", value.__self__), ("", value.__func__)]
    elif isinstance(value, functools.partial):
        parts = [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif isinstance(value, dict | list | tuple):
        parts = ((f"[{name!r}]", part) for name, part in (trees.fields_of(value) or {}).items())
    else:
        attributes = getattr(value, "__dict__", {}).items()
        parts = (("" if name == "__wrapped__" else f".{name}", part) for name, part in attributes)
    for step, part in parts if depth < _MAX_BLAME_DEPTH else ():
        if not _pickles(part):
            path, culprit = _blame(part, depth + 1)
            return step + path, culprit
    return "", value
