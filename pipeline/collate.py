"""Stacking elements into a batch, and cutting a batch into rows."""

import contextlib
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.pipeline import trees
from feedline.pipeline.chunk import Positions, as_array
from feedline.pipeline.rows import Rows

Collate = Callable[[list[Any]], Any]
Later = Callable[[Sequence[Any]], Any]
"""Gives something that will become the stack of these values, or None if it cannot."""

_PLAIN_NUMBERS = frozenset({int, float, bool})
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")


@dataclass(frozen=True)
class Padding:
    """`value` is one for all fields, or a tree of them. `length` fixes a ragged first axis."""

    value: Any
    length: int | None = None


def _paddings(padding: Padding | None, names: Mapping[Any, Any]) -> list[Padding | None]:
    """One for each field."""
    values = trees.fields_of(padding.value) if padding else None
    if padding is None or values is None:
        return [padding] * len(names)
    if isinstance(padding.value, Mapping) and (extra := values.keys() - names):
        raise ValueError(f"padding_value names {list(extra)}, but the fields are {list(names)}.")
    given = (values.get(name, values.get(index, 0)) for index, name in enumerate(names))
    return [Padding(value, padding.length) for value in given]


def stack(
    values: Sequence[Any] | Rows,
    padding: Padding | None = None,
    path: str = "",
    later: Later | None = None,
) -> Any:
    """One value of the same structure whose leaves have a new first axis."""
    if isinstance(values, Rows):
        named = zip(values.names, values.fields())
        return {name: _stack_column(each, f"[{name!r}]") for name, each in named}
    kinds = set(map(type, values))
    if kinds <= _PLAIN_NUMBERS:
        numbers = np.array(values)
        exact = float in kinds or numbers.dtype.kind != "f"  # Large integers may become floats.
        return numbers if exact else np.array(values, object)
    if type(None) in kinds or kinds <= {str, bytes}:
        return list(values)
    if later and (stand_in := later(values)) is not None:
        return stand_in
    if kinds == {np.ndarray}:
        return _stack_arrays(values, padding, path)
    first = values[0]
    if trees.is_tensor(first):
        return _stack_tensors(values, padding, path)
    if isinstance(first, list):
        leaf = next((leaf for leaf in map(_first_leaf, values) if leaf is not _NO_LEAF), 0)
        if _is_number(leaf) and all(map(_only_numbers, values)):
            return _stack_arrays([np.asarray(value) for value in values], padding, path)
        if isinstance(leaf, str | bytes) and all(map(_only_text, values)):
            return list(values)
    if (fields := trees.fields_of(first)) is not None:
        columns = zip(fields, _columns(values, fields, path), _paddings(padding, fields))
        later = later if type(first) in (dict, tuple) else None  # Others may look at their fields.
        stacks = [stack(each, own, f"{path}[{name!r}]", later) for name, each, own in columns]
        return trees.rebuild(first, stacks)
    if _is_number(first) or (hasattr(first, "shape") and not isinstance(first, str | bytes)):
        if any(issubclass(kind, str | bytes) for kind in kinds):
            raise TypeError(f"Cannot batch {_where(path)}: it holds both numbers and text.")
        return _stack_arrays(list(map(np.asarray, values)), padding, path)
    return list(values)


def _stack_column(column: Any, path: str) -> Any:
    """As its Python values would stack."""
    if not isinstance(column, np.ndarray):
        return stack(column, None, path)
    if column.ndim > 1:
        return column
    if column.dtype == np.uint64:
        return stack(column.tolist())
    return column.astype({"b": bool, "f": float}.get(column.dtype.kind, int))


def _where(path: str) -> str:
    return f"field {path}" if path else "the elements"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.number | np.bool_)


_NO_LEAF = object()


def _first_leaf(value: Any) -> Any:
    while isinstance(value, list):
        value = value[0] if value else _NO_LEAF
    return value


def _only_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return _is_number(value) or isinstance(value, np.ndarray)
    return _PLAIN_NUMBERS.issuperset(map(type, value)) or all(map(_only_numbers, value))


def _only_text(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_only_text, value))
    return isinstance(value, str | bytes)


def _columns(values: Sequence[Any], first: Mapping[Any, Any], path: str) -> list[list[Any]]:
    if set(map(type, values)) in ({dict}, {tuple}) and set(map(len, values)) == {len(first)}:
        with contextlib.suppress(KeyError):  # Other names, which the check below reports.
            return [list(map(operator.itemgetter(name), values)) for name in first]
    rows: Any = list(map(trees.fields_of, values))
    for value, row in zip(values, rows):
        if row is None or row.keys() != first.keys():
            other = f"is a {type(value).__name__}" if row is None else f"has {list(row)}"
            raise ValueError(
                f"Cannot batch {_where(path)}: one has the fields {list(first)} "
                f"and another {other}."
            )
    return [[row[name] for row in rows] for name in first]


def _common_shape(arrays: Sequence[Any], padding: Padding | None, path: str) -> tuple[int, ...]:
    shapes = list(map(tuple, dict.fromkeys(map(_shape, arrays))))
    for other in shapes[1:]:
        if padding is None or len(other) != len(shapes[0]):
            advice = "" if padding else " Use padded_batch, or a collate_fn."
            raise ValueError(
                f"Cannot batch {_where(path)}: the shapes {shapes[0]} and {other} differ.{advice}"
            )
    shape = tuple(map(max, zip(*shapes)))
    if padding and padding.length is not None and shape:
        return (max(padding.length, shape[0]), *shape[1:])
    return shape


def _common_dtype(arrays: Sequence[Any]) -> Any:
    if operator.countOf(map(_dtype, arrays), arrays[0].dtype) == len(arrays):
        return arrays[0].dtype
    # An empty list becomes a float array, which must not turn its batch of integers into floats.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)


def _pad_into(batch: Any, arrays: Sequence[Any]) -> Any:
    if batch.ndim == 2:  # The usual case, at a third of the cost.
        for index, array in enumerate(arrays):
            batch[index, : len(array)] = array
        return batch
    for row, array in zip(batch, arrays):
        row[tuple(map(slice, array.shape))] = array
    return batch


def _stack_arrays(arrays: Sequence[Any], padding: Padding | None, path: str) -> Any:
    shape = _common_shape(arrays, padding, path)
    dtype = _common_dtype(arrays)
    if padding is None or not shape:
        return np.array(arrays, dtype)
    batch = np.zeros((len(arrays), *shape), dtype)
    if padding.value != 0:
        batch[...] = padding.value
        if dtype.kind in "iub" and batch.size and batch.flat[0] != padding.value:
            raise ValueError(
                f"padding_value {padding.value!r} does not fit {_where(path)}: {dtype}."
            )
    return _pad_into(batch, arrays)


def _stack_tensors(values: Sequence[Any], padding: Padding | None, path: str) -> Any:
    torch = sys.modules["torch"]
    tensors = list(map(torch.as_tensor, values))
    shape = _common_shape(tensors, padding, path)
    if padding is None or not shape:
        return torch.stack(tensors)
    return _pad_into(tensors[0].new_full((len(tensors), *shape), padding.value), tensors)


class Table:
    """A tree of columns of one length, read by rows. Arrays, tensors and lists are columns.

    `batch` turns a list of arrays into a list of stacked arrays, which looks like a column of
    arrays. `stacked` says that the tree came from there.
    """

    def __init__(self, tree: Any, *, stacked: bool = False) -> None:
        self._tree = tree
        self._stacked = stacked
        lengths: dict[int, str] = {}
        self._measure(tree, "", lengths)
        if len(lengths) != 1:
            found = ", ".join(f"{_where(path)} has {n}" for n, path in lengths.items())
            raise ValueError(f"The fields must have one number of rows: {found or 'none exist'}.")
        (self.length,) = lengths

    def _fields(self, value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, list) and not (self._stacked and _holds_array(value)):
            return None
        return trees.fields_of(value)

    def _measure(self, value: Any, path: str, lengths: dict[int, str]) -> None:
        fields = self._fields(value)
        if fields is not None:
            for name, child in fields.items():
                self._measure(child, f"{path}[{name!r}]", lengths)
        elif isinstance(value, list | range) or getattr(value, "shape", None):
            lengths.setdefault(len(value), path)
        else:
            raise TypeError(
                f"Cannot cut {_where(path)} into rows: {type(value).__name__} has no first axis."
            )

    def rows(self, indices: Positions) -> list[Any]:
        """Copies of the rows at `indices`."""
        return self._rows(self._tree, as_array(indices))

    def _rows(self, value: Any, indices: Any) -> list[Any]:
        fields = self._fields(value)
        if fields is None:
            if isinstance(value, list | range):
                return trees.copies([value[i] for i in indices.tolist()])
            return list((value if trees.is_tensor(value) else np.asarray(value))[indices])
        columns = [self._rows(child, indices) for child in fields.values()]
        rows = zip(*columns) if columns else [()] * len(indices)
        return list(rows) if type(value) is tuple else [trees.rebuild(value, row) for row in rows]


def _holds_array(value: Any) -> bool:
    fields = trees.fields_of(value)
    return trees.is_array(value) if fields is None else any(map(_holds_array, fields.values()))
