"""Like elements travel field by field, which costs far less than pickling them one by one."""

import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from feedline.pipeline.rows import dicts
from feedline.transport.buffers import LARGE_BYTES, Outgoing

_MIN_COLUMN = 4
_MAX_COLUMN_DEPTH = 8
_MAX_FIELDS = 64
_LONG_BYTES = 2048
_LARGE_ROW_BYTES = 16 << 10
_MAX_LENT_BYTES = 64 << 20
_MAX_LENT_BUFFERS = 256
_lent: dict[int, int] = {}
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")


class Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, nbytes: int = 0) -> None:
        self.reduced = (function, arguments)
        self.nbytes = nbytes


def stack_later(rows: Sequence[Any]) -> Call | None:
    """Unpickles as the stack of large, like arrays or tensors, which are copied as it is sent."""
    tensors = is_dense_tensor(rows[0]) and all(map(_converts_to_numpy, rows))
    arrays = [row.numpy() for row in rows] if tensors else rows
    first = arrays[0]
    if set(map(type, arrays)) != {np.ndarray} or first.nbytes < _LARGE_ROW_BYTES or not first.ndim:
        return None
    if len({(each.shape, each.dtype) for each in arrays}) > 1 or not is_plain(first.dtype):
        return None
    # A window may keep the rows for long, and a view would keep more than it is counted for.
    if any(_bytes_kept_by(row) != first.nbytes for row in rows):
        return None
    shape, nbytes = (len(arrays), *first.shape), first.nbytes * len(arrays)
    stack = Call(np.ndarray, shape, first.dtype, Outgoing(arrays, nbytes), nbytes=nbytes)
    return Call(_tensor, stack, nbytes=nbytes) if tensors else stack


def _bytes_kept_by(row: Any) -> Any:
    """None if that is not known."""
    if type(row) is not np.ndarray:
        return row.untyped_storage().nbytes()
    owner = row if row.base is None else row.base
    return owner.nbytes if type(owner) is np.ndarray and owner.base is None else None


def is_plain(dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and dtype.itemsize > 0


def is_dense_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    odd = value.is_quantized or value.is_nested or value.layout != torch.strided
    return bool(value.is_cpu and not odd)


def column(values: list[Any], depth: int = 0) -> Any:
    """Something that unpickles as `values`. Like arrays are stacked, as each costs 7 µs alone."""
    kinds = set(map(type, values))
    if len(kinds) != 1 or depth > _MAX_COLUMN_DEPTH:
        return values
    kind, first = kinds.pop(), values[0]
    if kind is np.ndarray:
        return _array_column(values)
    if len(values) < _MIN_COLUMN and kind not in (dict, tuple, list):
        return values
    if kind is bytes and sum(lengths := list(map(len, values))) > _LONG_BYTES * len(values):
        parts = [np.frombuffer(value, np.uint8) for value in values]
        return Call(_bytes, Outgoing(parts, sum(lengths)), lengths)
    if kind is list and first and type(first[0]) is bytes:
        items = column(list(chain.from_iterable(values)), depth + 1)
        return Call(_lists, items, list(map(len, values)))
    if issubclass(kind, np.number | np.bool_) and len(set(map(_dtype, values))) == 1:
        return Call(list, np.array(values))
    if kind is dict and _have_like_fields(values):
        columns = (column(list(map(operator.itemgetter(k), values)), depth + 1) for k in first)
        return Call(dicts, tuple(first), *columns)
    if kind is tuple and first and len(set(map(len, values))) == 1:
        return Call(_tuples, *(column(list(each), depth + 1) for each in zip(*values)))
    if is_dense_tensor(first) and all(map(_converts_to_numpy, values)):
        return Call(_tensors, _array_column([value.numpy() for value in values]))
    return values


def _have_like_fields(values: list[Any]) -> bool:
    names = list(values[0])
    if not 0 < len(names) <= _MAX_FIELDS or set(map(type, names)) != {str}:
        return False
    return set(map(len, values)) == {len(names)} and list(chain(*values)) == names * len(values)


def _converts_to_numpy(tensor: Any) -> bool:
    known = str(tensor.dtype).rstrip("0123456789") in ("torch.float", "torch.int", "torch.uint")
    return known and is_dense_tensor(tensor) and not (tensor.requires_grad or tensor.is_neg())


def _array_column(arrays: list[Any]) -> Any:
    first, shapes = arrays[0], set(map(_shape, arrays))
    rows = {shape[1:] if shape else None for shape in shapes}
    dtypes = list(map(_dtype, arrays))
    alike = len(rows) == 1 and None not in rows and dtypes.count(first.dtype) == len(dtypes)
    if alike and len(arrays) >= _MIN_COLUMN and is_plain(first.dtype):
        lengths = [len(first)] * len(arrays) if len(shapes) == 1 else list(map(len, arrays))
        row_bytes = first.itemsize * math.prod(first.shape[1:])
        if max(lengths) * row_bytes < LARGE_BYTES:
            buffer = Outgoing(arrays, sum(lengths) * row_bytes)
            if len(shapes) == 1:
                return Call(_rows, buffer, first.dtype, (len(arrays), *first.shape))
            return Call(_runs, buffer, first.dtype, first.shape[1:], lengths)
    # Views, because pickle would give back one array where a function returned one twice.
    return [array.view() for array in arrays]


def _lend(data: Any) -> Any:
    """The buffer as an array that rows may be views of, or None if they must be copies.

    A view saves a copy, but one that is kept keeps all the other rows. So only so much is lent.
    """
    if sum(_lent.copy().values()) + len(data) > _MAX_LENT_BYTES or len(_lent) >= _MAX_LENT_BUFFERS:
        return None
    root = np.frombuffer(memoryview(data), np.uint8)
    _lent[id(root)] = root.nbytes
    weakref.finalize(root, _lent.pop, id(root)).atexit = False
    return root


def _rows(data: Any, dtype: Any, shape: tuple[int, ...]) -> list[Any]:
    if (root := _lend(data)) is not None:
        return list(np.ndarray(shape, dtype, root))
    return list(map(np.ndarray.copy, np.ndarray(shape, dtype, data)))


def _runs(data: Any, dtype: Any, row: tuple[int, ...], lengths: list[int]) -> list[Any]:
    root = _lend(data)
    whole: Any = np.ndarray((sum(lengths), *row), dtype, data if root is None else root)
    runs = _lists(whole, lengths)
    return list(map(np.ndarray.copy, runs)) if root is None else runs


def _bytes(data: Any, lengths: list[int]) -> list[bytes]:
    return list(map(bytes, _lists(memoryview(data), lengths)))


def _lists(items: Any, lengths: list[int]) -> list[Any]:
    return [items[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]


def _tuples(*columns: list[Any]) -> list[Any]:
    return list(zip(*columns))


def _tensor(array: Any) -> Any:
    return __import__("torch").from_numpy(array)


def _tensors(arrays: list[Any]) -> list[Any]:
    return list(map(_tensor, arrays))
