"""The global generators of `random`, NumPy and, if the user has imported it, PyTorch."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_WATCH_SEED = 0x5EED


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed(key: int) -> None:
    random.seed(key)
    # Both are Mersenne Twisters: given the same words they would draw the same numbers.
    np.random.seed(key if key < 2**32 else (key & 0xFFFFFFFF, key >> 32, 1))
    if (generator := _torch_generator()) is not None:
        generator.manual_seed(key ^ key >> 32 ^ 1)


def get_state() -> Any:
    generator = _torch_generator()
    torch_state = None if generator is None else generator.get_state()
    return random.getstate(), np.random.get_state(legacy=False), torch_state


def set_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if state[2] is not None:
        _torch_generator().set_state(state[2])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = get_state()
    try:
        yield
    finally:
        set_state(state)


class _Twins:
    """Generators kept in step with the global ones, so that a draw from those shows at once."""

    def __init__(self) -> None:
        self._python, self._numpy = random.Random(), np.random.RandomState()
        self._torch: bytes | None = None

    def in_step(self) -> bool:
        python, numpy = self._python.random(), self._numpy.random()
        return (python, numpy, self._torch) == (random.random(), np.random.random(), _torch_bytes())

    def line_up(self) -> None:
        seed(_WATCH_SEED)
        self._python.seed(_WATCH_SEED)
        self._numpy.seed(_WATCH_SEED)
        self._torch = _torch_bytes()


def _torch_bytes() -> bytes | None:
    generator = _torch_generator()
    return None if generator is None else generator.get_state().numpy().tobytes()


def watch() -> _Twins:
    """Starts a watch for draws. Seeding every call instead would cost far more than most calls."""
    if not (twins := _twins()).in_step():
        twins.line_up()
    return twins


_twins = functools.cache(_Twins)
