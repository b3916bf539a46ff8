"""Turns a list of elements into a pickled envelope and array buffers that travel beside it.

Every large array, and every field of small ones, has a buffer of its own. So keeping a batch's
labels does not keep its images.
"""

import contextlib
import functools
import io
import operator
import pickle
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from feedline.pipeline import trees
from feedline.pipeline.chunk import Failure
from feedline.pipeline.rows import Items, Rows, as_list
from feedline.transport import runs
from feedline.transport.buffers import LARGE_BYTES, Outgoing, tensor_bytes
from feedline.transport.columns import Call, column, is_dense_tensor, is_plain
from feedline.transport.exceptions import reduce_failure
from feedline.transport.limits import MAX_ELEMENT_BYTES

_MAX_RUN_ELEMENT_BYTES = 4096

Decoded: TypeAlias = Items | runs.Runs
"""A slice of it gives `Items`."""


def encode(elements: Items, *, trusted: bool = True) -> tuple[bytes, list[Outgoing]]:
    """An element that cannot be pickled, or is too large, becomes a failure.

    Unless the buffers' way is `trusted`, none of them holds a pickle.
    """
    try:
        return _encode(_outermost(elements, trusted))
    except Exception:
        return _encode(list(map(_sendable, as_list(elements))))


def _outermost(elements: Items, trusted: bool) -> Any:
    if isinstance(elements, Rows):
        return elements.like(
            [c if isinstance(c, np.ndarray) else _outermost(c, trusted) for c in elements.columns]
        )
    if trusted and len(elements) > runs.RUN and trees.nbytes(elements[0]) < _MAX_RUN_ELEMENT_BYTES:
        with contextlib.suppress(runs.NotPlainError):
            return Call(runs.Runs, *runs.packed(elements))
    return column(elements)


def decode(envelope: Any, buffers: Sequence[Any]) -> Decoded:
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
        if kind is Call:
            return value.reduced
        if kind is Outgoing:
            return _same, (self._place(value),)
        if (kind is np.ndarray or kind is np.memmap) and is_plain(value.dtype):
            data = self._place(Outgoing([value], value.nbytes))
            return np.ndarray, (value.shape, value.dtype, data)
        if kind is Failure:
            return reduce_failure(value, lambda part: _encode(part, in_band=True)[0])
        if isinstance(value, type) and value.__module__ == "__main__":
            return _main_class, (value.__qualname__, cloudpickle.dumps(value))
        if is_dense_tensor(value):
            # Its own pickle would hold the whole storage that it is a view of.
            return _tensor, (
                tensor_bytes(value),
                value.dtype,
                tuple(value.shape),
                value.requires_grad,
            )
        return super().reducer_override(value)


def _take_buffer(
    placed: dict[int, Outgoing], buffers: list[Outgoing], buffer: pickle.PickleBuffer
) -> bool:
    """Whether the buffer stays in the envelope."""
    ours = placed.pop(id(buffer), None)
    if ours is not None:
        buffers.append(ours)
    return ours is None


def _same(value: Any) -> Any:
    return value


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
