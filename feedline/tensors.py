"""Turning elements into PyTorch tensors, and moving those to a device ahead of the trainer."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.adapted import map_leaves
from feedline.pipeline.dataset import Dataset


def to_tensors(element: Any) -> Any:
    """The element with its NumPy numbers as tensors that share their memory. The rest is kept.

    >>> to_tensors({"x": np.arange(2), "name": "a"})
    {'x': tensor([0, 1]), 'name': 'a'}
    """
    return map_leaves(_tensor, element)


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":  # From ml_dtypes, which from_numpy does not know.
        return _tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "biufc":
        return value
    if not (array.flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")  # No tensor can share it.
    return torch.from_numpy(array)


class Conversion:
    """Adds the ops that convert, pin and move a loader's elements."""

    def __init__(self, device: Any, pin_memory: bool, prefetch: int) -> None:
        self._device = None if device is None else torch.device(device)
        self._prefetch = prefetch
        to_cuda = self._device is not None and self._device.type == "cuda"
        if to_cuda and not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, but PyTorch finds no CUDA device here.")
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory has no effect: there is no CUDA device.", stacklevel=3)
        # Made here because the current device is per thread, and the prefetch thread's is 0.
        pins = to_cuda or (pin_memory and torch.cuda.is_available())
        self._stream = torch.cuda.Stream(self._device if to_cuda else None) if pins else None

    def __call__(self, loader: Dataset) -> Dataset:
        loader = loader.map(to_tensors)
        if self._stream is not None:
            moved = loader.map(self._on_own_stream).prefetch(self._prefetch)
            return moved.map(partial(map_leaves, _handed_over))
        if self._device is not None and self._device.type != "cpu":
            return loader.map(partial(map_leaves, self._moved)).prefetch(self._prefetch)
        return loader  # The loader reads ahead already, and a thread would only take the GIL.

    def _on_own_stream(self, element: Any) -> Any:
        assert self._stream is not None
        with torch.cuda.stream(self._stream):
            element = map_leaves(self._moved, element)
        self._stream.synchronize()  # This thread waits for the copy, so the trainer need not.
        return element

    def _moved(self, value: Any) -> Any:
        pins = self._stream is not None
        # As in a DataLoader, a batch class of the user's own may say how it is pinned.
        if pins and hasattr(value, "pin_memory"):
            value = value.pin_memory()
        if self._device is not None and isinstance(value, torch.Tensor):
            value = value.to(self._device, non_blocking=pins)
        return value


def _handed_over(value: Any) -> Any:
    """Keeps the copying stream from reusing the memory while the trainer's kernels read it."""
    if isinstance(value, torch.Tensor) and value.is_cuda:
        value.record_stream(torch.cuda.current_stream(value.device))
    return value
