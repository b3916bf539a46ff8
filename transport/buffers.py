"""Array bytes on their way out, and their optional compression."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import lz4.frame
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

LARGE_BYTES = 64 << 10
"""What is smaller stays in the envelope."""


class Outgoing:
    """Arrays of one dtype and row shape that travel as one buffer, copied only once."""

    def __init__(self, arrays: Sequence[Any], nbytes: int) -> None:
        self._arrays = arrays
        self.nbytes = nbytes

    @staticmethod
    def of(data: Any) -> "Outgoing":
        array = np.frombuffer(data, np.uint8)
        return Outgoing([array], array.nbytes)

    def copy_into(self, memory: Any, offset: int = 0) -> None:
        first = self._arrays[0]
        if len(self._arrays) == 1:
            np.ndarray(first.shape, first.dtype, memory, offset)[...] = first
        else:
            shape = (sum(map(len, self._arrays)), *first.shape[1:])
            np.concatenate(self._arrays, out=np.ndarray(shape, first.dtype, memory, offset))

    def contiguous(self) -> Bytes:
        first = self._arrays[0]
        if len(self._arrays) == 1 and first.flags.c_contiguous:
            return np.ndarray(self.nbytes, np.uint8, first)
        result = np.empty(self.nbytes, np.uint8)
        self.copy_into(result)
        return result


def tensor_bytes(tensor: Any) -> Bytes | None:
    """None if it is empty."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.view(sys.modules["torch"].uint8).numpy() if flat.numel() else None


def compressor(name: str) -> tuple[Callable[[Any], bytes], Callable[[Any], bytearray]]:
    """How to compress, and how to get writable bytes back."""
    if name == "lz4":
        return lz4.frame.compress, lambda data: lz4.frame.decompress(data, return_bytearray=True)
    try:
        import zstandard
    except ImportError:
        raise ImportError('compression="zstd" needs a package: pip install zstandard') from None
    return (
        lambda data: zstandard.compress(data, 1),
        lambda data: bytearray(zstandard.decompress(data)),
    )
