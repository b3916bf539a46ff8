"""Elements as trees: mappings, tuples, lists and dataclasses with anything else at the leaves."""

import copy
import dataclasses
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from itertools import islice
from typing import Any

import numpy as np

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
_SAMPLED = 16
_SIZED_DEPTH = 6


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The children of `value` by name or index, or None for a leaf."""
    kind = type(value)
    if kind in ATOMS or kind is np.ndarray:
        return None
    if kind is dict or isinstance(value, Mapping):
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(like: Any, children: Iterable[Any]) -> Any:
    """A value of the type and field names of `like` that holds `children`."""
    kind = type(like)
    if kind is dict:
        return dict(zip(like, children))
    if isinstance(like, tuple | list):
        return kind(*children) if hasattr(like, "_fields") else kind(children)
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return dict(zip(like, children))
    result = copy.copy(like)
    assign = type(result).__setitem__ if isinstance(like, Mapping) else object.__setattr__
    for name, child in zip(fields_of(like) or (), children):
        assign(result, name, child)
    return result


def copies(values: list[Any]) -> list[Any]:
    """The values with their containers and arrays copied, so that changing one is harmless."""
    if ATOMS.issuperset(map(type, values)):
        return values
    return [_copy(value) for value in values]


def _copy(value: Any) -> Any:
    if type(value) in ATOMS:
        return value
    if type(value) is list:
        return copies(value.copy())
    if is_array(value):
        return value.clone() if is_tensor(value) else value.copy()
    fields = fields_of(value)
    return value if fields is None else rebuild(value, map(_copy, fields.values()))


def nbytes(value: Any, depth: int = 0) -> int:
    """About how much memory `value` holds. Long containers are sampled."""
    size = sys.getsizeof(value) if type(value) in ATOMS else getattr(value, "nbytes", None)
    if isinstance(size, int):
        return size + 32
    if isinstance(value, list | tuple):
        return total_nbytes(value, depth + 1)
    if hasattr(value, "getbands"):  # A Pillow image keeps its pixels out of sight.
        return int(value.width * value.height * 4)
    fields = fields_of(value) or getattr(value, "__dict__", None)
    if not fields:
        return sys.getsizeof(value)
    sample = list(islice(fields.values(), 4 * _SAMPLED))
    children = sum(nbytes(child, depth + 1) for child in sample) if depth < _SIZED_DEPTH else 0
    return sys.getsizeof(value) + children * len(fields) // len(sample)


def total_nbytes(values: list[Any] | tuple[Any, ...], depth: int = 0) -> int:
    if not values or depth >= _SIZED_DEPTH:
        return sys.getsizeof(values)
    # An odd stride does not lock on to data that alternates.
    sample = values[:: len(values) // (_SAMPLED // 2) | 1]
    return sum(nbytes(value, depth) for value in sample) * len(values) // len(sample)
