"""`Dataset`: the pipeline language. Each method checks its arguments and adds one op."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.pipeline import checks, recipes, trees
from feedline.pipeline.collate import Collate, Padding, Table
from feedline.pipeline.op import Op
from feedline.pipeline.ops.batch import Batch
from feedline.pipeline.ops.concatenate import Concatenate
from feedline.pipeline.ops.filter import Filter
from feedline.pipeline.ops.generator import Generator
from feedline.pipeline.ops.ignore_errors import IgnoreErrors
from feedline.pipeline.ops.interleave import Interleave
from feedline.pipeline.ops.map import Enumerate, Map, RandomMap, WithSeed
from feedline.pipeline.ops.mix import Choose
from feedline.pipeline.ops.pack import Pack
from feedline.pipeline.ops.prefetch import Prefetch
from feedline.pipeline.ops.repeat import NOTHING_TO_REPEAT, Repeat
from feedline.pipeline.ops.shuffle import Shuffle
from feedline.pipeline.ops.slice import Shard, Skip, Take
from feedline.pipeline.ops.sources import Indexable, Items, Range, Slices
from feedline.pipeline.ops.zip import Zip
from feedline.pipeline.readers.sources import FileSources

if TYPE_CHECKING:
    from feedline.client.loader import DataServiceDataset

_MAX_CYCLE_LENGTH = 65536


class Dataset(FileSources):
    """A pipeline. Ops return new datasets, and each pass over one is its next epoch.

    >>> list(Dataset.range(4).map(lambda x: x * x).batch(2))
    [array([0, 1]), array([4, 9])]
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._op,)

    def _then(self, op: Op) -> Dataset:
        result = Dataset(op)
        if op.services:  # The n-th pass is the job's n-th iteration, whatever ops follow.
            result._progress = self._progress
        return result

    @staticmethod
    def range(*args: int) -> Dataset:
        """The integers of Python's `range`.

        >>> list(Dataset.range(1, 7, 2))
        [1, 3, 5]
        """
        values = range(*args)
        if values[checks.MAX_POSITION :]:
            raise ValueError(f"{values} is too long: use repeat() for an endless dataset.")
        return Dataset(Range(values))

    @staticmethod
    def from_tensor_slices(tree: Any) -> Dataset:
        """The rows of an array, tensor or list, or of a dict, tuple or dataclass of them.

        >>> list(Dataset.from_tensor_slices({"x": [1, 2], "y": ["a", "b"]}))
        [{'x': 1, 'y': 'a'}, {'x': 2, 'y': 'b'}]
        """
        return Dataset(Slices(Table(tree)))

    @staticmethod
    def from_sequence(obj: Any) -> Dataset:
        """Anything with `__len__` and `__getitem__`: a list, a PyTorch or Hugging Face dataset.

        >>> list(Dataset.from_sequence("abc"))
        ['a', 'b', 'c']
        """
        if type(obj) in (list, tuple):
            return Dataset(Items(tuple(obj)))
        if trees.is_array(obj):
            return Dataset(Slices(Table(obj)))
        if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")) or isinstance(
            obj, Mapping
        ):
            raise TypeError(
                f"from_sequence needs a sequence, with __len__ and __getitem__, and a "
                f"{type(obj).__name__} is none. from_generator takes an iterable, and "
                "from_tensor_slices a dict of columns."
            )
        return Dataset(Indexable(obj, len(obj)))

    @staticmethod
    def from_generator(fn: Callable[[], Iterable[Any]]) -> Dataset:
        """What `fn()` yields. It runs in one lane: `range(n).flat_map(fn)` is the parallel form.

        >>> list(Dataset.from_generator(lambda: iter("ab")))
        ['a', 'b']
        """
        return Dataset(Generator(checks.function("from_generator's argument", fn)))

    def map(self, fn: Callable[[Any], Any]) -> Dataset:
        """`fn(element)` for each element.

        >>> list(Dataset.range(3).map(str))
        ['0', '1', '2']
        """
        return self._then(Map(self._op, checks.function("map's argument", fn)))

    def random_map(self, fn: Callable[[Any, np.random.Generator], Any]) -> Dataset:
        """`fn(element, rng)`, with a generator keyed by seed, epoch, op and position.

        >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random())
        >>> list(noisy.map(int))
        [0, 1, 2]
        """
        return self._then(RandomMap(self._op, checks.function("random_map's argument", fn)))

    def filter(self, fn: Callable[[Any], Any]) -> Dataset:
        """The elements for which `fn` is true.

        >>> list(Dataset.range(5).filter(lambda x: x % 2))
        [1, 3]
        """
        return self._then(Filter(self._op, checks.function("filter's argument", fn)))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> Dataset:
        """The elements of the Dataset or iterable that `fn` returns for each element.

        >>> list(Dataset.range(3).flat_map(lambda n: [n] * n))
        [1, 2, 2]
        """
        fn = checks.function("flat_map's argument", fn)
        return self._then(Interleave(self._op, fn, "flat_map"))

    def interleave(
        self, fn: Callable[[Any], Iterable[Any]], cycle_length: int, block_length: int = 1
    ) -> Dataset:
        """Like `flat_map`, taking `block_length` in turn from each of `cycle_length` results.

        >>> list(Dataset.from_sequence(["ab", "cd"]).interleave(list, cycle_length=2))
        ['a', 'c', 'b', 'd']
        """
        op = Interleave(
            self._op,
            checks.function("interleave's fn", fn),
            cycle_length=checks.integer(
                "interleave's cycle_length", cycle_length, 1, _MAX_CYCLE_LENGTH
            ),
            block_length=checks.integer("interleave's block_length", block_length, 1),
        )
        return self._then(op)

    def with_seed(self, seed: int) -> Dataset:
        """Sets the seed of every op, before or after this one, that has none. The default is 0.

        >>> list(Dataset.range(4).shuffle().with_seed(7))
        [2, 0, 3, 1]
        """
        return self._then(WithSeed(self._op, checks.integer("The seed", seed, -(2**63), 2**64 - 1)))

    def shuffle(self, buffer_size: int | None = None, seed: int | None = None) -> Dataset:
        """Shuffles everything, or within windows of `buffer_size`, anew in each epoch.

        >>> sorted(Dataset.range(4).shuffle())
        [0, 1, 2, 3]
        """
        size = checks.optional_integer("shuffle's buffer_size", buffer_size, 1)
        if size is None and (self._op.endless or not self._op.indexed):
            raise ValueError(
                "shuffle() needs a buffer_size on a stream or an endless dataset. To shuffle "
                "everything, do so before any filter, flat_map or endless repeat."
            )
        return self._then(Shuffle(self._op, size, checks.seed("shuffle's seed", seed)))

    def batch(
        self, n: int, drop_remainder: bool = False, collate_fn: Collate | None = None
    ) -> Dataset:
        """Stacks `n` elements field by field, or gives the list of them to `collate_fn`.

        >>> list(Dataset.range(3).batch(2))
        [array([0, 1]), array([2])]
        """
        fn = checks.function("batch's collate_fn", collate_fn, optional=True)
        return self._then(
            Batch(self._op, checks.integer("The batch size", n, 1), bool(drop_remainder), fn)
        )

    def padded_batch(self, n: int, padding_value: Any = 0, drop_remainder: bool = False) -> Dataset:
        """Like `batch`, padding each field to its largest shape. Give one value, or one per field.

        >>> next(iter(Dataset.from_sequence([[1], [2, 3]]).padded_batch(2))).tolist()
        [[1, 0], [2, 3]]
        """
        n = checks.integer("The batch size", n, 1)
        return self._then(Batch(self._op, n, bool(drop_remainder), padding=Padding(padding_value)))

    def unbatch(self) -> Dataset:
        """The rows of each element.

        >>> list(Dataset.from_sequence([["a", "b"], ["c"]]).unbatch())
        ['a', 'b', 'c']
        """
        return self._then(recipes.unbatch(self._op))

    def repeat(self, count: int | None = None) -> Dataset:
        """The dataset `count` times, or endlessly, shuffled anew each time.

        >>> list(Dataset.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        count = checks.optional_integer("repeat's count", count)
        if count is None and self._op.length == 0:
            raise ValueError(NOTHING_TO_REPEAT)
        checks.integer("The length of the repeated dataset", (count or 0) * (self._op.length or 0))
        return self._then(Repeat(self._op, count))

    def take(self, n: int) -> Dataset:
        """The first `n` elements.

        >>> list(Dataset.range(9).take(2))
        [0, 1]
        """
        return self._then(Take(self._op, checks.integer("take's n", n)))

    def skip(self, n: int) -> Dataset:
        """All but the first `n` elements.

        >>> list(Dataset.range(4).skip(2))
        [2, 3]
        """
        return self._then(Skip(self._op, checks.integer("skip's n", n)))

    def shard(self, n: int, index: int) -> Dataset:
        """Every `n`-th element, from the one at `index`.

        >>> list(Dataset.range(7).shard(3, 1))
        [1, 4]
        """
        n = checks.integer("shard's n", n, 1)
        return self._then(Shard(self._op, n, checks.integer("shard's index", index, 0, n - 1)))

    def enumerate(self) -> Dataset:
        """Pairs of position and element.

        >>> list(Dataset.from_sequence("ab").enumerate())
        [(0, 'a'), (1, 'b')]
        """
        return self._then(Enumerate(self._op))

    def concatenate(self, other: Dataset) -> Dataset:
        """This dataset, then `other`.

        >>> list(Dataset.range(2).concatenate(Dataset.range(1)))
        [0, 1, 0]
        """
        first = self._op.branches if isinstance(self._op, Concatenate) else (self._op,)
        return Dataset(Concatenate((*first, *_ops_of("concatenate", [other]))))

    def zip(*datasets: Dataset) -> Dataset:
        """Tuples of one element from each dataset, until the shortest ends.

        >>> list(Dataset.zip(Dataset.range(9), Dataset.from_sequence("ab")))
        [(0, 'a'), (1, 'b')]
        """
        return Dataset(Zip(_ops_of("zip", datasets)))

    def prefetch(self, n: int) -> Dataset:
        """Keeps `n` elements ready, computed by a thread. Workers need none and ignore it.

        >>> list(Dataset.range(3).prefetch(2))
        [0, 1, 2]
        """
        return self._then(Prefetch(self._op, checks.integer("prefetch's n", n, 1)))

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence[Dataset], choice_dataset: Dataset, stop_on_empty_dataset: bool = True
    ) -> Dataset:
        """The next element of `datasets[i]` for each `i` of `choice_dataset`.

        Choosing a dataset that has ended ends the mix, or else is skipped.

        >>> inputs = [Dataset.from_sequence("ab"), Dataset.from_sequence("xy")]
        >>> list(Dataset.choose_from_datasets(inputs, Dataset.from_sequence([1, 0, 1])))
        ['x', 'a', 'y']
        """
        name = "choose_from_datasets"
        ops = (*_ops_of(name, datasets), *_ops_of(name, [choice_dataset]))
        return Dataset(Choose(ops, bool(stop_on_empty_dataset)))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
    ) -> Dataset:
        """Draws each element from a dataset picked at random by weight.

        >>> inputs = [Dataset.from_sequence("aaa"), Dataset.from_sequence("b")]
        >>> sorted(Dataset.sample_from_datasets(inputs, weights=[3, 1]))
        ['a', 'a', 'a', 'b']
        """
        ops = _ops_of("sample_from_datasets", datasets)
        return Dataset(recipes.sample(ops, weights, seed, stop_on_empty_dataset))

    def ignore_errors(
        self,
        *types: type[BaseException],
        log_warning: bool = True,
        on_error: Callable[[BaseException], Any] | None = None,
        max_consecutive: int | None = 1000,
    ) -> Dataset:
        """Drops the elements that failed, with one of `types` if any are given, and counts them.

        It raises if more than `max_consecutive` in a row fail, or the whole of a pass.

        >>> list(Dataset.from_sequence(["1", "x", "3"]).map(int).ignore_errors(log_warning=False))
        [1, 3]
        """
        for kind in types:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise TypeError(f"ignore_errors takes exception classes, not {kind!r}.")
        on_error = checks.function("on_error", on_error, optional=True)
        limit = checks.optional_integer("max_consecutive", max_consecutive)
        return self._then(IgnoreErrors(self._op, types, bool(log_warning), on_error, limit))

    def group_by_window(
        self,
        key_func: Callable[[Any], int | str],
        reduce_func: Callable[[Any, Dataset], Iterable[Any]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], int] | None = None,
        max_buffered: int | None = None,
    ) -> Dataset:
        """Collects elements by key, and gives `reduce_func(key, window)` for each full window.

        Leftovers come last, in key order. Past `max_buffered` elements the oldest window goes.

        >>> list(Dataset.range(5).group_by_window(lambda x: x % 2, lambda _, w: w.batch(2), 2))
        [array([0, 2]), array([1, 3]), array([4])]
        """
        op = recipes.group_by_window(
            self._op, key_func, reduce_func, window_size, window_size_func, max_buffered, Dataset
        )
        return self._then(op)

    def bucket_by_sequence_length(
        self,
        length_func: Callable[[Any], int],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        batches_per_step: int = 1,
        pad_to_boundary: bool = False,
        collate_fn: Collate | None = None,
        padding_value: Any = 0,
    ) -> Dataset:
        """Padded batches of like length; `batches_per_step` in a row come from one bucket.

        A boundary is the least length of the next bucket.

        >>> ds = Dataset.from_sequence([[1], [1, 2, 3], [1, 2], [1, 2, 3, 4]])
        >>> [batch.shape for batch in ds.bucket_by_sequence_length(len, [3], [2, 2])]
        [(2, 2), (2, 4)]
        """
        op = recipes.bucket_by_sequence_length(
            self._op,
            length_func,
            bucket_boundaries,
            bucket_batch_sizes,
            batches_per_step,
            pad_to_boundary,
            collate_fn,
            padding_value,
        )
        return self._then(op)

    def pack(self, length: int, padding_value: int = 0) -> Dataset:
        """Token sequences into rows of `length`; one that does not fit goes on in the next row.

        Segments count from 1 in each row, and 0 is padding. Positions count from 0 in each segment.

        >>> next(iter(Dataset.from_sequence([[7, 8], [9]]).pack(4)))["segment_ids"].tolist()
        [1, 1, 2, 0]
        """
        padding_value = checks.integer("pack's padding_value", padding_value, -(2**62))
        return self._then(Pack(self._op, checks.integer("pack's length", length, 1), padding_value))

    def distribute(self, address: str | None = None, **options: Any) -> DataServiceDataset:
        """Runs the pipeline on a cluster and returns the loader that reads it.

        With no address it uses `FEEDLINE_ADDRESS`, or else starts a private cluster on this
        machine. `"inline"` runs the same plan in this process. The options are in the manual.

        >>> list(Dataset.range(3).map(str).distribute("inline"))
        ['0', '1', '2']
        """
        from feedline.distribute import distribute

        return distribute(self, address, **options)


def _ops_of(name: str, datasets: Iterable[Any]) -> tuple[Op, ...]:
    given = [] if isinstance(datasets, Dataset) else list(datasets)
    if not given or not all(isinstance(dataset, Dataset) for dataset in given):
        raise TypeError(f"{name} needs one Dataset or more, not {reprlib.repr(datasets)}.")
    return tuple(dataset._op for dataset in given)
