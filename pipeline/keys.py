"""Keyed hashes and permutations.

Saved states pin the order of elements, so everything random about that order comes from the
integer arithmetic here and not from a library's generator, whose stream may change.
"""

import functools
import math

import numpy as np
import xxhash
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_STEP = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# NumPy would turn a scalar into such an array in each operation.
_U = {n: np.array(n, np.uint64) for n in (_STEP, _FIRST, _SECOND, 27, 30, 31)}
_SORTED_UP_TO = 4096
_ROUNDS = 6


def derive(*parts: int | str) -> int:
    """A 64-bit key that depends on every part and on their order."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def hashes(key: int | Hashes, values: Ints | Hashes) -> Hashes:
    """The SplitMix64 output of each value under its key."""
    x: Hashes = values.view(np.uint64) * _U[_STEP]
    x += np.array(key, np.uint64)
    x ^= x >> _U[30]
    x *= _U[_FIRST]
    x ^= x >> _U[27]
    x *= _U[_SECOND]
    x ^= x >> _U[31]
    return x


def below(key: int, values: Ints, limit: int) -> Ints:
    """A number in `range(limit)` for each value."""
    return (hashes(key, values) % np.uint64(limit)).view(np.int64)


@functools.lru_cache(maxsize=8)
def _sorted_by_hash(key: int, size: int) -> Ints:
    return permutations([key], size)[0]  # type: ignore[no-any-return]


def permutations(keys: list[int], size: int) -> Ints:
    """A row for each key, as `permute` gives it for a size of up to `_SORTED_UP_TO`.

    A Feistel network over so few values is far from uniform. The hashes are distinct.
    """
    values = np.arange(size)[None].repeat(len(keys), axis=0)
    return hashes(np.array(keys, np.uint64)[:, None], values).argsort()


def permute(key: int, size: int, indices: Ints) -> Ints:
    """Where a keyed permutation of `range(size)` sends each index, without building it."""
    if size <= _SORTED_UP_TO:
        return _sorted_by_hash(key, size)[indices]
    side = math.isqrt(size - 1) + 1
    left, right = np.divmod(indices, side)
    for round_ in range(_ROUNDS):
        left, right = right, (left + below(derive(key, round_), right, side)) % side
    result: Ints = left * side + right
    outside = result >= size
    if outside.any():
        result[outside] = permute(key, size, result[outside])
    return result
