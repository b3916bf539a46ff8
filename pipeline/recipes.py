"""Ops that are other ops with a function of Feedline's own."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from feedline.pipeline import checks
from feedline.pipeline.collate import Collate, Padding, Table
from feedline.pipeline.op import Described, Op, Unary
from feedline.pipeline.ops.batch import Batch
from feedline.pipeline.ops.concatenate import Concatenate
from feedline.pipeline.ops.group import Key, Windows
from feedline.pipeline.ops.interleave import Interleave
from feedline.pipeline.ops.mix import Sample
from feedline.pipeline.ops.sources import Items

Wrap = Callable[[Op], Described]


@dataclass(frozen=True)
class rows:  # Named as errors should show it.
    stacked: bool

    def __call__(self, batch: Any) -> list[Any]:
        table = Table(batch, stacked=self.stacked)
        return table.rows(range(table.length))


def unbatch(op: Op) -> Op:
    maker = op
    while isinstance(maker, Unary) and not isinstance(maker, Batch | Interleave):
        if maker.name in ("map", "random_map", "enumerate"):
            break
        maker = maker.input
    return Interleave(op, rows(isinstance(maker, Batch) and maker.fn is None), "unbatch")


@dataclass(frozen=True)
class _Reducer:
    __wrapped__: Callable[[Key, Any], Any]
    wrap: Wrap

    def __call__(self, window: tuple[Key, list[Any]]) -> Any:
        return self.__wrapped__(window[0], self.wrap(Items(window[1], copied=False)))


def group_by_window(
    op: Op,
    key_func: Callable[[Any], Any],
    reduce_func: Callable[[Key, Any], Any],
    window_size: int | None,
    window_size_func: Callable[[Key], int] | None,
    max_buffered: int | None,
    wrap: Wrap,
) -> Op:
    if (window_size is None) == (window_size_func is None):
        raise ValueError("group_by_window needs exactly one of window_size and window_size_func.")
    windows = Windows(
        op,
        checks.function("group_by_window's key_func", key_func),
        checks.optional_integer("group_by_window's window_size", window_size, 1),
        checks.function("group_by_window's window_size_func", window_size_func, optional=True),
        checks.optional_integer("group_by_window's max_buffered", max_buffered, 1),
    )
    reducer = _Reducer(checks.function("group_by_window's reduce_func", reduce_func), wrap)
    return Interleave(windows, reducer, windows.name)


@dataclass(frozen=True)
class _Bucket:
    __wrapped__: Callable[[Any], Any]
    boundaries: tuple[int, ...]
    bounded: bool

    def __call__(self, element: Any) -> int:
        length = checks.integer("A length", self.__wrapped__(element))
        bucket = bisect.bisect_right(self.boundaries, length)
        if self.bounded and bucket == len(self.boundaries):
            raise ValueError(
                f"With pad_to_boundary, lengths must be below the last boundary, "
                f"{self.boundaries[-1]}, and this one is {length}."
            )
        return bucket


@dataclass(frozen=True)
class batches:  # Named as errors should show it.
    sizes: tuple[int, ...]
    per_step: int
    paddings: tuple[Padding, ...]
    collate_fn: Collate | None

    def window_size(self, bucket: Any) -> int:
        return self.sizes[bucket] * self.per_step  # type: ignore[no-any-return]

    def __call__(self, window: tuple[int, list[Any]]) -> Described:
        bucket, elements = window
        size, larger = divmod(len(elements), self.per_step)
        if size == 0:  # Too few for a step of their own.
            size, larger = min(len(elements), self.sizes[bucket]), 0
        cut = larger * (size + 1)
        # A bucket's leftovers are spread evenly, so that they too fill a step.
        parts = [
            Batch(Items(part, copied=False), n, False, self.collate_fn, self.paddings[bucket])
            for part, n in ((elements[:cut], size + 1), (elements[cut:], size))
        ]
        inner = Described()
        inner._op = Concatenate(tuple(parts)) if larger else parts[1]
        return inner


def bucket_by_sequence_length(
    op: Op,
    length_func: Callable[[Any], Any],
    bucket_boundaries: Sequence[int],
    bucket_batch_sizes: Sequence[int],
    batches_per_step: int,
    pad_to_boundary: bool,
    collate_fn: Collate | None,
    padding_value: Any,
) -> Op:
    boundaries = tuple(checks.integer("A bucket boundary", n, 1) for n in bucket_boundaries)
    sizes = tuple(checks.integer("A bucket's batch size", n, 1) for n in bucket_batch_sizes)
    if any(a >= b for a, b in pairwise(boundaries)) or (pad_to_boundary and not boundaries):
        raise ValueError(f"bucket_boundaries must ascend, and {list(boundaries)} does not.")
    if len(sizes) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} bucket_boundaries make {len(boundaries) + 1} buckets, but "
            f"bucket_batch_sizes has {len(sizes)} sizes."
        )
    per_step = checks.integer("batches_per_step", batches_per_step, 1)
    lengths = [n - 1 if pad_to_boundary else None for n in (*boundaries, 1)]
    reducer = batches(
        sizes,
        per_step,
        tuple(Padding(padding_value, length) for length in lengths),
        checks.function("collate_fn", collate_fn, optional=True),
    )
    bucket = _Bucket(checks.function("length_func", length_func), boundaries, pad_to_boundary)
    windows = Windows(op, bucket, None, reducer.window_size, None, (boundaries, sizes, per_step))
    return Interleave(windows, reducer, windows.name)


def sample(ops: Sequence[Op], weights: Any, seed: int | None, stop_on_empty: bool) -> Op:
    try:
        values = [1.0] * len(ops) if weights is None else [float(weight) for weight in weights]
    except (TypeError, ValueError):
        raise TypeError(
            f"sample_from_datasets needs numbers as weights, not {weights!r}."
        ) from None
    if len(values) != len(ops):
        raise ValueError(f"sample_from_datasets got {len(values)} weights for {len(ops)} datasets.")
    if not all(0 <= weight < math.inf for weight in values) or not any(values):
        raise ValueError(
            f"sample_from_datasets needs finite weights, none negative and not all zero: {values}."
        )
    read = tuple(op for op, weight in zip(ops, values) if weight)
    seed = checks.seed("sample_from_datasets's seed", seed)
    return Sample(read, bool(stop_on_empty), tuple(filter(None, values)), seed)
