"""A hash of a pipeline's ops, code and captured values that is the same in every process.

A pickle is not: it depends on the order of sets, on object identity and on random class ids.
"""

import dataclasses
import enum
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from feedline.pipeline import trees
from feedline.pipeline.op import Op
from feedline.pipeline.per_process import PerProcess
from feedline.transport.buffers import tensor_bytes


def captured_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The closure variables, defaults and globals that travel with a function sent by value."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(names), reversed(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()
    # The same globals that cloudpickle sends; a name that is only an attribute is not one.
    for name in cloudpickle.cloudpickle._extract_code_globals(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def fingerprint(value: Any) -> str:
    return _Hasher().digest(value).hex()


class _Hasher:
    def __init__(self) -> None:
        # Holding each value keeps its id from being reused.
        self._known: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in trees.ATOMS:
            return xxhash.xxh3_128_digest(value if type(value) is bytes else ascii(value).encode())
        if id(value) not in self._known:
            self._known[id(value)] = (value, b"cycle")
            digest = xxhash.xxh3_128(type(value).__name__.encode())
            for part in self._parts(value):
                digest.update(part)
            self._known[id(value)] = (value, digest.digest())
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (list, tuple):
            if {int, float, str}.issuperset(map(type, value)):
                return [ascii(value).encode()]
            return list(map(self.digest, value))
        if kind in (set, frozenset):
            return sorted(map(self.digest, value))
        if kind is dict:
            return sorted(self.digest(key) + self.digest(item) for key, item in value.items())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = np.ndarray(value.nbytes, np.uint8, np.ascontiguousarray(value))
            return [repr((value.dtype, value.shape)).encode(), data]
        if kind is bytearray:
            return [value]
        return [self.digest(self._content(value))]

    def _content(self, value: Any) -> Any:
        if isinstance(value, Op):
            fields = dataclasses.fields(value)  # type: ignore[arg-type]
            return [getattr(value, field.name) for field in fields]
        if isinstance(value, PerProcess):
            return value.factory
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
        if isinstance(value, types.FunctionType | type):
            return self._definition(value)
        if isinstance(value, enum.Enum):
            return [type(value).__qualname__, value.name, value.value]
        if trees.is_tensor(value) and not (value.is_sparse or value.is_quantized):
            return [str(value.dtype), tuple(value.shape), tensor_bytes(value)]
        return _reduced(value)

    def _definition(self, value: Any) -> Any:
        if is_importable(value) or value.__module__ == "builtins":
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, types.FunctionType):
            return [value.__code__, dict(captured_by(value))]
        # What decorators and metaclasses add follows from the rest, and may hold addresses.
        members = {
            name: member
            for name, member in vars(value).items()
            if isinstance(member, types.FunctionType)
            or not (name.startswith("_abc") or name.endswith("_") or _is_slot(member))
        }
        return [value.__qualname__, value.__bases__, members]


def _is_slot(member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)


def _reduced(value: Any) -> Any:
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
