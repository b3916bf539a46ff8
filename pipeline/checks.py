"""Checks of the arguments that users pass, with errors that name the argument."""

import operator
import reprlib
from typing import Any

MAX_POSITION = 2**62
"""No dataset is longer, so sums of positions fit in 64 bits."""


def integer(name: str, value: Any, minimum: int = 0, maximum: int = MAX_POSITION) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}.")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}.")
    return number


def optional_integer(
    name: str, value: Any, minimum: int = 0, maximum: int = MAX_POSITION
) -> int | None:
    return None if value is None else integer(name, value, minimum, maximum)


def seed(name: str, value: Any) -> int | None:
    return optional_integer(name, value, -(2**63), 2**64 - 1)


def function(name: str, value: Any, *, optional: bool = False) -> Any:
    if not callable(value) and not (optional and value is None):
        raise TypeError(f"{name} must be a function, not {reprlib.repr(value)}.")
    return value


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
