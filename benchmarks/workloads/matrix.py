"""Every op, reader and consumer mode, with three sizes of element, in process and served.

A cell is named `case/size/place`, and its rate counts source records. Each system measures many
cells in one process and in short windows, so the figures are rough: they show where to look.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache, partial
from itertools import chain, count, cycle, islice, product
from typing import Any

import numpy as np

import record_files
from measure import Meter, bare_rate
from systems import ENDLESS, dataloader, feedline, grain, ray, streaming, tf_data
from workload import CELLS_VARIABLE, FEEDLINE, Figures, Medians, Row, Target, Workload

# An element's bytes, and how many of them make a batch.
SIZES = {"tiny": (8, 256), "typical": (32_000, 32), "huge": (10_000_000, 2)}
WEIGHTS = [0.5, 0.3, 0.2]
MODES = {
    "ranks": [{"consumer_index": i, "num_consumers": 2, "last_step": "drop"} for i in (0, 1)],
    "broadcast": [{"trainer_id": "a"}, {"trainer_id": "b"}],
    "queue": [{}, {}],
}
LIMIT, OF_PEER = "python", "/ best peer"

meter = Meter("records/s", warm_up_seconds=0.1, window_seconds=0.5)
peer_meter = replace(meter, window_seconds=0.25)


@dataclass(frozen=True)
class Kit:
    """What a case builds with. A tiny element is an integer, and others are arrays full of one."""

    system: str
    nbytes: int
    n: int

    @property
    def Dataset(self) -> Any:
        return {FEEDLINE: feedline, "grain": grain, "tf.data": tf_data}[self.system].dataset_class()

    def function(self, kind: str = "plain") -> Callable[[Any], Any]:
        """From an index to an element. Ragged ones are a half to one and a half times the size."""
        full, length = tf_data.full if self.system == "tf.data" else np.full, self.length
        return {
            "plain": (lambda i: i) if self.nbytes == 8 else lambda i: full(length, i),
            "ragged": lambda i: full(length // 2 + i * 7919 % length, i),
            "row": lambda i: {"id": i, "age": i % 90, "features": full(length, i)},
        }[kind]

    @property
    def length(self) -> int:
        return max(8, self.nbytes // 8)

    def source(self, count: int = ENDLESS, kind: str = "plain") -> Any:
        indices = self.Dataset.range(count)
        return indices if (self.nbytes, kind) == (8, "plain") else indices.map(self.function(kind))

    def modulo(self, n: int) -> Callable[[Any], Any]:
        return (lambda x: x % n) if self.nbytes == 8 else lambda x: x[0] % n

    def evens(self) -> Any:
        return self.source().filter(
            (lambda x: x % 2 == 0) if self.nbytes == 8 else lambda x: x[0] % 2 == 0
        )

    def adults(self) -> Any:
        return self.source(kind="row").filter(lambda row: row["age"] >= 45)

    def files(self, form: str) -> list[str]:
        return record_files.sized_paths(form, self.nbytes)

    def reader(self, form: str) -> Any:
        tf = self.system == "tf.data"
        return tf_data.reader(form) if tf else getattr(self.Dataset, f"from_{form}")


def shards(k: Kit) -> Any:
    paths, read = k.Dataset.from_tensor_slices(k.files("text")).repeat(), k.reader("text")
    return paths.interleave(lambda path: read(path), 4).shuffle(4 * k.n).batch(k.n)


def audio(k: Kit) -> Any:
    length = tf_data.length if k.system == "tf.data" else len
    boundaries = [k.length * quarters // 4 for quarters in (3, 4, 5)]
    return k.source(kind="ragged").bucket_by_sequence_length(length, boundaries, [k.n] * 4)


Table = dict[str, Callable[[Kit], Any]]

# Feedline and tf.data spell these alike.
SHARED: Table = {
    "map": lambda k: k.Dataset.range(ENDLESS).map(k.function()),
    "filter": Kit.evens,
    "shuffle_buffer": lambda k: k.evens().shuffle(4 * k.n),
    "batch": lambda k: k.source().batch(k.n),
    "padded_batch": lambda k: k.source(kind="ragged").padded_batch(k.n),
    "unbatch": lambda k: k.source().batch(k.n).unbatch(),
    "repeat": lambda k: k.source(1000).repeat(),
    "slices": lambda k: k.source().skip(1).take(ENDLESS // 2).shard(1, 0),
    "enumerate": lambda k: k.source().enumerate(),
    "concatenate": lambda k: k.source(9).concatenate(k.source()),
    "zip": lambda k: k.Dataset.zip(k.source(), k.source()),
    "prefetch": lambda k: k.source().prefetch(k.n),
    "flat_map": lambda k: k.Dataset.range(ENDLESS).flat_map(lambda i: k.source(k.n)),
    "interleave": lambda k: k.Dataset.range(ENDLESS).interleave(lambda i: k.source(1000), 4),
    "choose": lambda k: k.Dataset.choose_from_datasets(
        [k.source() for _ in WEIGHTS], k.Dataset.range(3).repeat()
    ),
    "sample": lambda k: k.Dataset.sample_from_datasets([k.source() for _ in WEIGHTS], WEIGHTS, 0),
    # One in a hundred fails.
    "ignore_errors": lambda k: (
        k.Dataset.range(ENDLESS)
        .map(partial(divided, k.function()))
        .ignore_errors(log_warning=False)
    ),
    "group_by_window": lambda k: k.source().group_by_window(
        k.modulo(4), lambda key, window: window, min(k.n, 32)
    ),
    "audio": audio,
    "tabular": lambda k: k.adults().shuffle(8 * k.n).batch(k.n),
    "shards": shards,
}
READERS: Table = {
    form: lambda k, form=form: k.reader(form)(k.files(form)).repeat()
    for form in record_files.FORMATS
}
CASES: dict[str, Table] = {
    FEEDLINE: SHARED
    | READERS
    | {
        "random_map": lambda k: k.source().random_map(lambda x, rng: x),
        "shuffle": lambda k: k.source().shuffle(),
        "pack": lambda k: k.source(kind="ragged").pack(k.length * k.n),
    },
    "tf.data": SHARED | {form: READERS[form] for form in ("text", "tfrecord")},
    "grain": {name: SHARED[name] for name in ("map", "filter", "batch", "repeat")}
    | {
        "random_map": lambda k: k.source().random_map(lambda x, rng: x, seed=0),
        "shuffle": lambda k: k.source().shuffle(0),
        "shuffle_buffer": lambda k: grain.shuffled(k.evens(), 4 * k.n),
        "slices": lambda k: k.source()[1:][: ENDLESS // 2][::1],
        "enumerate": lambda k: k.source().map_with_index(lambda i, x: (i, x)),
        "concatenate": lambda k: k.Dataset.concatenate([k.source(9), k.source()]),
        "zip": lambda k: grain.experimental().ZipMapDataset([k.source(), k.source()]),
        "prefetch": lambda k: grain.prefetched(k.source(), k.n),
        "flat_map": lambda k: grain.flat_mapped(lambda i: list(map(k.function(), range(k.n)))),
        "interleave": lambda k: grain.interleaved(lambda i: k.source(1000), 4),
        "choose": lambda k: grain.round_robin([k.source() for _ in WEIGHTS]),
        # The nearest op: it keeps the proportions, but in a fixed pattern and with no draws.
        "sample": lambda k: k.Dataset.mix([k.source() for _ in WEIGHTS], WEIGHTS),
        "pack": lambda k: grain.packed(k.source(kind="ragged"), k.length * k.n),
        "tabular": lambda k: grain.shuffled(k.adults(), 8 * k.n).batch(k.n),
    },
    "datasets": {
        form: lambda k, form=form: streaming.datasets(form, k.files(form)).repeat(None)
        for form in ("text", "jsonl", "csv", "parquet")
    },
    "webdataset": {"tar": lambda k: streaming.webdataset(k.files("tar"))},
    # Only served, and only these: it takes seconds to reach its rate.
    "ray": {"map": lambda k: ray_rows(k, 1), "filter": lambda k: ray_rows(k, 2)},
}
BATCHED = {"batch", "padded_batch", "pack", "audio", "tabular", "shards"}
TWO_FOR_ONE = {"filter", "shuffle_buffer", "zip", "tabular"}
SOURCES = dict.fromkeys(["padded_batch", "pack", "audio"], "ragged") | {"tabular": "row"}
SOURCES |= {"shards": "text"} | {form: form for form in READERS}
UNREADABLE = {("datasets", "jsonl", "huge")}  # Arrow's parser refuses so long a line.
ONE_SIZE = {"tabular": "tiny", "shards": "typical"}


def divided(function: Callable[[Any], Any], index: Any) -> Any:
    return function(index // (index % 100))


def ray_rows(k: Kit, step: int) -> Any:
    def make_columns(indices: list[int]) -> dict[str, np.ndarray]:
        return {"x": np.array(list(map(k.function(), indices))[::step])}

    return ray.pipeline(make_columns, min(65536, 10**8 // k.nbytes)).iter_rows()


def cells() -> list[tuple[str, ...]]:
    """Those that were asked for. Each consumer mode has an indexed case and a stream."""
    every = chain(
        product(CASES[FEEDLINE], SIZES, ["local", "served"]),
        product(["map", "filter"], SIZES, MODES),
    )
    patterns = os.environ.get(CELLS_VARIABLE, "*").split(",")
    return [
        (case, size, place)
        for case, size, place in every
        if ONE_SIZE.get(case, size) == size
        and any(fnmatch(f"{case}/{size}/{place}", pattern) for pattern in patterns)
    ]


def like(case: str, size: str, place: str) -> tuple[str, str, str]:
    """The peers' cell to compare with: none of them has the consumer modes."""
    return case, size, "local" if place == "local" else "served"


@contextmanager
def opened(k: Kit, case: str, size: str, place: str, address: str) -> Iterator[Iterator[Any]]:
    dataset = CASES[k.system][case](k)
    dataset = grain.iterable(dataset) if k.system == "grain" else dataset
    with ExitStack() as stack:
        if place == "local" or k.system == "ray":
            yield iter(dataset)
        elif k.system == FEEDLINE:
            shared = [{"job_name": f"{case}-{size}-{place}"} | one for one in MODES.get(place, [])]
            loaders = [dataset.distribute(address, **options) for options in shared or [{}]]
            first, *others = map(iter, map(stack.enter_context, loaders))
            yield chain.from_iterable(zip(first, *others)) if others else first
        elif k.system == "tf.data":
            yield iter(tf_data.distribute(dataset, address, **tf_data.UNSHARDED))
        else:  # Unlike Grain's own workers, these start in no time and can send lists.
            yield dataloader.in_lists(
                dataset, 1 if case in BATCHED else min(256, 2**18 // k.nbytes)
            )


def outlast_first_reads(elements: Iterator[Any], count: int) -> None:
    """A job's reads start small and grow, which for a stream takes longer than the warm-up."""
    deadline = time.monotonic() + 1.5
    for _ in islice(elements, count):
        if time.monotonic() > deadline:
            break


def measure(system: str, served: bool) -> Figures:
    wanted = cells() if system == FEEDLINE else dict.fromkeys(like(*cell) for cell in cells())
    wanted = [c for c in wanted if c[0] in CASES[system] and served == (c[2] != "local")]
    wanted = [c for c in wanted if (system, *c[:2]) not in UNREADABLE]
    service = {FEEDLINE: feedline, "tf.data": tf_data}.get(system) if served and wanted else None
    timer = {FEEDLINE: meter, "ray": replace(meter, warm_up_seconds=2, window_seconds=1)}
    figures = {}
    with service.cluster() if service else nullcontext("") as address:
        for case, size, place in wanted:
            print(name := f"{case}/{size}/{place}", flush=True)  # A failure shows the last.
            k = Kit(system, *SIZES[size])
            records = (k.n if case in BATCHED else 1) * (2 if case in TWO_FOR_ONE else 1)
            with opened(k, case, size, place, address) as elements:
                next(elements)
                if system == FEEDLINE and served:
                    outlast_first_reads(elements, min(10**6, 10**9 // k.nbytes) // records)
                figures[name] = records * timer.get(system, peer_meter).rate(elements)[meter.unit]
            del elements  # Or its workers would go on beside the next cell.
    return figures


def bare(source: str, size: str, served: bool) -> Iterator[Any]:
    """The function or the parsing alone. To be served, an array must also be copied once."""
    k = Kit(LIMIT, *SIZES[size])
    if source in READERS:
        return chain.from_iterable(
            record_files.parse(source, p, True) for p in cycle(k.files(source))
        )
    elements = map(k.function(source), count())
    if not served or size == "tiny":
        return elements
    reused = np.empty(2 * k.length, int)
    return (np.copyto(reused[: len(array)], array) for array in elements)


def limits() -> Figures:
    @cache
    def limit(source: str, size: str, place: str) -> float:
        next(elements := bare(source, size, False))
        if place == "local":
            return peer_meter.rate(elements)[meter.unit]
        return bare_rate(peer_meter, partial(bare, source, size, True))[meter.unit]

    wanted = dict.fromkeys(like(*cell) for cell in cells())
    return {"/".join(cell): limit(SOURCES.get(cell[0], "plain"), *cell[1:]) for cell in wanted}


def worst_first(medians: Medians) -> Medians:
    """A line for each cell, named with its best peer."""
    lines = {}
    for cell in cells():
        name, others = "/".join(cell), "/".join(like(*cell))
        rates = {row.split()[0]: m[others] for row, m in medians.items() if others in m}
        ours = [m[name] for row, m in medians.items() if row.startswith(FEEDLINE) and name in m]
        if ours:
            line, limit = {meter.unit: ours[0]}, rates.pop(LIMIT, None)
            if peer := max(rates.keys() - {FEEDLINE}, key=rates.get, default=None):
                name, line[OF_PEER] = f"{name} ({peer})", ours[0] / rates[peer]
            lines[name] = line | ({"% of limit": 100 * ours[0] / limit} if limit else {})
    return dict(sorted(lines.items(), key=lambda line: line[1].get(OF_PEER, np.inf)))


def five_times_the_peer(case: str) -> Target:
    def derive(medians: Medians) -> float:
        lines = {name.split()[0]: line for name, line in worst_first(medians).items()}
        return lines[f"{case}/tiny/local"][OF_PEER]

    return Target(f"{case}/tiny/local {OF_PEER}", derive, at_least=5)


WORKLOADS = [
    Workload(
        "matrix",
        "each op, reader and consumer mode beside the best peer and the limit, worst first",
        rows=[
            *(
                Row(system, partial(measure, system, place == "served"), place)
                for system, place in product(CASES, ["local", "served"])
                if (system, place) != ("ray", "local")
            ),
            Row(LIMIT, limits, "limits"),
        ],
        targets=[
            five_times_the_peer(case)
            for case in ("map", "filter", "choose", "sample", "ignore_errors", "group_by_window")
        ],
        lines=worst_first,
        timeout_seconds=900,
    )
]
