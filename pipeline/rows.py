"""Dicts held by field, which become Python objects only when something needs them so."""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from feedline.pipeline import trees
from feedline.pipeline.keys import Ints

MAX_FIELDS = 256


class Rows:
    """Like dicts, none of which has failed. A column is a list or an array.

    A flat array stands for plain numbers, and any other for its rows, which are arrays.

    >>> Rows(("x", "name"), [np.arange(3), ["a", "b", "c"]])[1:].tolist()
    [{'x': 1, 'name': 'b'}, {'x': 2, 'name': 'c'}]
    """

    __slots__ = ("columns", "names")

    def __init__(self, names: tuple[str, ...], columns: Sequence[Any]) -> None:
        self.names, self.columns = names, columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def like(self, columns: Sequence[Any]) -> "Rows":
        return type(self)(self.names, columns)

    def __getitem__(self, part: slice) -> "Rows":
        return self.like([column[part] for column in self.columns])

    def take(self, indices: Ints) -> "Rows":
        listed = indices.tolist()
        return self.like(
            [
                column[indices] if type(column) is np.ndarray else [column[i] for i in listed]
                for column in self.columns
            ]
        )

    def batched(self, n: int) -> "Rows | None":
        """The rows as whole batches, if that takes no more than another shape."""
        if len(self) % n or any(getattr(column, "ndim", 1) == 1 for column in self.columns):
            return None
        return self.like([column.reshape(-1, n, *column.shape[1:]) for column in self.columns])

    def fields(self) -> Sequence[Any]:
        """The values for each name, which a subclass may work out from other columns."""
        return self.columns

    @property
    def nbytes(self) -> int:
        return sum(
            column.nbytes if type(column) is np.ndarray else trees.total_nbytes(column)
            for column in self.columns
        )

    def tolist(self) -> list[Any]:
        return dicts(self.names, *map(_listed, self.fields()))

    def form(self) -> Hashable:
        """Rows of equal form can be joined column by column."""
        return self.names, *(
            (each.dtype.num, each.shape[1:]) if type(each) is np.ndarray else None
            for each in self.columns
        )


def _listed(column: Any) -> Any:
    if type(column) is not np.ndarray:
        return column
    return column.tolist() if column.ndim == 1 else list(column)


Items: TypeAlias = list[Any] | Rows


def as_list(items: Items) -> list[Any]:
    return items.tolist() if isinstance(items, Rows) else items


def nbytes(items: Items) -> int:
    return items.nbytes if isinstance(items, Rows) else trees.total_nbytes(items)


def alike(parts: list[Any]) -> list[Rows]:
    """The parts if they are all rows with the same columns, or else nothing."""
    same = list not in map(type, parts) and len({part.form() for part in parts}) == 1
    return parts if same else []


def joined(parts: Sequence[Items]) -> Items:
    """May be one of the parts itself."""
    filled: list[Any] = list(filter(None, parts))
    if len(filled) == 1:
        return filled[0]  # type: ignore[no-any-return]
    if alike(filled):
        columns = zip(*(part.columns for part in filled))
        return filled[0].like(list(map(_joined_column, columns)))  # type: ignore[no-any-return]
    return list(chain.from_iterable(map(as_list, filled)))


def _joined_column(parts: Sequence[Any]) -> Any:
    return np.concatenate(parts) if type(parts[0]) is np.ndarray else joined(parts)


def dicts(names: tuple[str, ...], *columns: list[Any]) -> list[Any]:
    if len(names) > MAX_FIELDS:
        return [dict(zip(names, row)) for row in zip(*columns)]
    return _dict_maker(len(names))(*names, zip(*columns))


@functools.cache
def _dict_maker(count: int) -> Callable[..., list[Any]]:
    """A dict display is twice as fast as any loop. Only a number goes into this source."""
    names, values = ("".join(f"{letter}{i}, " for i in range(count)) for letter in "kv")
    display = ", ".join(f"k{i}: v{i}" for i in range(count))
    maker: Callable[..., list[Any]] = eval(
        f"lambda {names} rows: [{{{display}}} for {values} in rows]"
    )
    return maker
