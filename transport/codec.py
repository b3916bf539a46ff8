"""Turns a list of elements into a pickled envelope and array buffers that travel beside it.

Every large array, and every field of small ones, has a buffer of its own. So keeping a batch's
labels does not keep its images.
"""

import functools
import io
import operator
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import numpy as np

from feedline.pipeline import trees
from feedline.pipeline.chunk import Failure
from feedline.transport.buffers import Outgoing
from feedline.transport.exceptions import reduce_failure
from feedline.transport.limits import MAX_ELEMENT_BYTES

LARGE_BYTES = 64 << 10
_MIN_COLUMN = 4
_MAX_COLUMN_DEPTH = 8
_MAX_LENT_BYTES = 64 << 20
_MAX_LENT_BUFFERS = 256
_lent: dict[int, int] = {}
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")


def encode(elements: list[Any]) -> tuple[bytes, list[Outgoing]]:
    """An element that cannot be pickled, or is too large, becomes a failure."""
    try:
        return _encode(_column(elements, 0))
    except Exception:
        return _encode(list(map(_sendable, elements)))


def decode(envelope: Any, buffers: Sequence[Any]) -> list[Any]:
    return pickle.loads(envelope, buffers=buffers)  # type: ignore[no-any-return]


def _encode(value: Any, in_band: bool = False) -> tuple[bytes, list[Outgoing]]:
    file = io.BytesIO()
    pickler = _Pickler(file, in_band)
    pickler.dump(value)
    if file.tell() + sum(buffer.nbytes for buffer in pickler.buffers) > MAX_ELEMENT_BYTES:
        raise ValueError(f"An element may have {MAX_ELEMENT_BYTES >> 30} GB at most.")
    return file.getvalue(), pickler.buffers


def _sendable(element: Any) -> Any:
    try:
        _encode(element)
    except Exception as error:
        error.add_note(f"A worker cannot send this {type(element).__name__} as an element.")
        return Failure(error)
    return element


class _Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduced = (function, arguments)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, in_band: bool) -> None:
        self.buffers: list[Outgoing] = []
        self._placed: dict[int, Outgoing] = {}
        self._in_band = in_band
        # Not a method, whose cycle would keep the arrays alive until the next collection.
        take = functools.partial(_take_buffer, self._placed, self.buffers)
        super().__init__(file, protocol=5, buffer_callback=take)

    def _place(self, buffer: Outgoing) -> Any:
        if self._in_band or buffer.nbytes < LARGE_BYTES:
            data = bytearray(buffer.nbytes)
            buffer.copy_into(data)
            return data
        placeholder = pickle.PickleBuffer(bytearray(1))
        self._placed[id(placeholder)] = buffer
        return placeholder

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Call:
            return value.reduced
        if kind is Outgoing:
            return _same, (self._place(value),)
        if (kind is np.ndarray or kind is np.memmap) and _is_plain(value.dtype):
            data = self._place(Outgoing([value], value.nbytes))
            return np.ndarray, (value.shape, value.dtype, data)
        if kind is Failure:
            return reduce_failure(value, lambda part: _encode(part, in_band=True)[0])
        if isinstance(value, type) and value.__module__ == "__main__":
            return _main_class, (value.__qualname__, cloudpickle.dumps(value))
        if _is_dense_tensor(value):
            # Its own pickle would hold the whole storage that it is a view of.
            flat = value.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
            data = flat.view(sys.modules["torch"].uint8).numpy() if flat.numel() else None
            return _tensor, (data, value.dtype, tuple(value.shape), value.requires_grad)
        return super().reducer_override(value)


def _take_buffer(
    placed: dict[int, Outgoing], buffers: list[Outgoing], buffer: pickle.PickleBuffer
) -> bool:
    """Whether the buffer stays in the envelope."""
    ours = placed.pop(id(buffer), None)
    if ours is not None:
        buffers.append(ours)
    return ours is None


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and dtype.itemsize > 0


def _is_dense_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    odd = value.is_quantized or value.is_nested or value.layout != torch.strided
    return bool(value.is_cpu and not odd)


def _column(values: list[Any], depth: int) -> Any:
    """Something that unpickles as `values`. Like arrays are stacked, as each costs 7 µs alone."""
    kinds = set(map(type, values))
    if len(kinds) != 1 or depth > _MAX_COLUMN_DEPTH or kinds <= trees.ATOMS:
        return values
    kind, first = kinds.pop(), values[0]
    if kind is np.ndarray:
        return _array_column(values)
    if len(values) < _MIN_COLUMN and not (kind in (dict, tuple) and len(values) > 1):
        return values
    if issubclass(kind, np.number | np.bool_) and len(set(map(_dtype, values))) == 1:
        return _Call(list, np.array(values))
    if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, values))) == 1:
        columns = (_column(list(map(operator.itemgetter(k), values)), depth + 1) for k in first)
        return _Call(_dicts, tuple(first), *columns)
    if kind is tuple and first and len(set(map(len, values))) == 1:
        return _Call(_tuples, *(_column(list(column), depth + 1) for column in zip(*values)))
    if _is_dense_tensor(first) and all(map(_converts_to_numpy, values)):
        return _Call(_tensors, _array_column([value.numpy() for value in values]))
    return values


def _converts_to_numpy(tensor: Any) -> bool:
    known = str(tensor.dtype).rstrip("0123456789") in ("torch.float", "torch.int", "torch.uint")
    return known and _is_dense_tensor(tensor) and not (tensor.requires_grad or tensor.is_neg())


def _array_column(arrays: list[Any]) -> Any:
    first, shapes = arrays[0], set(map(_shape, arrays))
    rows = {shape[1:] if shape else None for shape in shapes}
    dtypes = list(map(_dtype, arrays))
    alike = len(rows) == 1 and None not in rows and dtypes.count(first.dtype) == len(dtypes)
    if alike and len(arrays) >= _MIN_COLUMN and _is_plain(first.dtype):
        lengths = [len(first)] * len(arrays) if len(shapes) == 1 else list(map(len, arrays))
        row_bytes = first.itemsize * int(np.prod(first.shape[1:]))
        if max(lengths) * row_bytes < LARGE_BYTES:
            buffer = Outgoing(arrays, sum(lengths) * row_bytes)
            if len(shapes) == 1:
                return _Call(_rows, buffer, first.dtype, (len(arrays), *first.shape))
            return _Call(_runs, buffer, first.dtype, first.shape[1:], lengths)
    # Views, because pickle would give back one array where a function returned one twice.
    return [array.view() for array in arrays]


def _same(value: Any) -> Any:
    return value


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
    runs = [whole[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]
    return list(map(np.ndarray.copy, runs)) if root is None else runs


def _dicts(names: tuple[Any, ...], *columns: list[Any]) -> list[Any]:
    dicts = [{names[0]: value} for value in columns[0]]
    for name, column in zip(names[1:], columns[1:]):
        for row, value in zip(dicts, column):
            row[name] = value
    return dicts


def _tuples(*columns: list[Any]) -> list[Any]:
    return list(zip(*columns))


def _tensors(arrays: list[Any]) -> list[Any]:
    return list(map(__import__("torch").from_numpy, arrays))


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    torch = sys.modules["torch"]  # Unpickling the dtype has imported it.
    flat = torch.empty(0, dtype=dtype) if data is None else torch.from_numpy(data).view(dtype)
    return flat.reshape(shape).requires_grad_(requires_grad)


def _main_class(name: str, pickled: bytes) -> Any:
    """The script's own class, also where another process of the script sent the pipeline."""
    try:
        found = operator.attrgetter(name)(sys.modules["__main__"])
    except AttributeError:
        found = None
    return found if isinstance(found, type) else _class_by_value(pickled)


_class_by_value = functools.lru_cache(maxsize=256)(pickle.loads)
