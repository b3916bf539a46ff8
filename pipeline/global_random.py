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


def _next_draws() -> tuple[float, float, bytes | None]:
    generator = _torch_generator()
    torch_state = None if generator is None else generator.get_state().numpy().tobytes()
    return random.random(), np.random.random(), torch_state


@functools.cache
def _draws_when_untouched(with_torch: bool) -> tuple[float, float, bytes | None]:
    seed(_WATCH_SEED)
    return _next_draws()


def watch() -> Any:
    """Starts a watch for draws. Seeding every call instead would cost far more than most calls."""
    expected = _draws_when_untouched(_torch_generator() is not None)
    seed(_WATCH_SEED)
    return expected


def drew(watched: Any) -> bool:
    return bool(_next_draws() != watched)
