"""Reading files of each format with no other work, by rows and by batches."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice, repeat
from typing import Any

import numpy as np

import record_files
from measure import Meter, bare_rate
from systems import WORKERS, feedline, ray, streaming
from workload import Figures, Row, Target, Workload, beats_best_peer, ratio

RATE = "rows/s"
BATCH_SIZE = 250  # Divides the row groups, so that every batch is full.
RAY_PASSES = 200  # Ray has no endless repeat, so it is given each file this often.


def meter(batch_size: int | None) -> Meter:
    return Meter(RATE, per_element=batch_size or 1, window_seconds=2)


def with_feedline(form: str, batch_size: int | None) -> Figures:
    dataset = getattr(feedline.dataset_class(), f"from_{form}")(record_files.paths(form))
    if form == "tfrecord":  # Ray cannot leave the records unparsed.
        from feedline import per_process

        # Importing TensorFlow draws random numbers, which within `map` would get each call seeded.
        example = per_process(record_files.example_class)
        dataset = dataset.map(partial(record_files.parse_example, example=example))
    dataset = dataset.repeat()
    return meter(batch_size)(feedline.loader(dataset.batch(batch_size) if batch_size else dataset))


def with_feedline_columns(batch_size: int) -> Figures:
    paths = record_files.paths("parquet")
    dataset = feedline.dataset_class().from_parquet(paths, batch_size=batch_size).repeat()
    return meter(batch_size)(feedline.loader(dataset))


def with_ray(form: str, batch_size: int | None) -> Figures:
    data = ray.start()
    read = {
        "text": data.read_text,
        "jsonl": data.read_json,
        "csv": data.read_csv,
        "parquet": data.read_parquet,
        "tar": partial(data.read_webdataset, decoder=None),
        "tfrecord": partial(
            data.read_tfrecords, override_num_blocks=RAY_PASSES * record_files.FILES
        ),
    }[form]
    dataset = read(_linked(record_files.paths(form), RAY_PASSES))
    elements = dataset.iter_batches(batch_size=batch_size) if batch_size else dataset.iter_rows()
    # Whole files arrive at once, so a short window may hold only a burst.
    return ray.measure(replace(meter(batch_size), window_seconds=6), elements)


def _linked(paths: list[str], copies: int) -> list[str]:
    """Under new names, since a reader may drop a path that it is given twice."""
    links = []
    for number, path in enumerate(paths * copies):
        links.append(os.path.abspath(f"{number}-{os.path.basename(path)}"))
        os.link(path, links[-1])
    return links


def with_datasets(form: str, batch_size: int | None, workers: int) -> Figures:
    dataset = streaming.datasets(form, record_files.paths(form))
    if workers:
        return _in_dataloader(partial(_batches_of_shard, dataset), batch_size)
    passes = (dataset.iter(batch_size) if batch_size else dataset for _ in repeat(None))
    return meter(batch_size)(nullcontext(chain.from_iterable(passes)))


def _batches_of_shard(dataset: Any, batch_size: int | None) -> Iterator[Any]:
    # Within a DataLoader's worker, the dataset picks that worker's files by itself.
    while True:
        yield from dataset.iter(batch_size) if batch_size else _lists(iter(dataset), BATCH_SIZE)


def with_webdataset(batch_size: int | None) -> Figures:
    dataset = streaming.webdataset(record_files.paths("tar"))
    batches = partial(_lists, size=batch_size or 64)
    return _in_dataloader(lambda *_: batches(iter(dataset)), batch_size)


def _lists(rows: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, size)), [])


def _in_dataloader(batches: Any, batch_size: int | None) -> Figures:
    """Rows travel in lists and are taken apart here, which is far quicker than one at a time."""
    from torch.utils.data import DataLoader, IterableDataset

    class Batches(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return batches(batch_size)

    loader = DataLoader(Batches(), batch_size=None, num_workers=WORKERS, collate_fn=lambda x: x)
    return meter(batch_size)(nullcontext(loader if batch_size else chain.from_iterable(loader)))


def with_bare_loops(form: str, batch_size: int | None) -> Figures:
    """Processes that parse and deliver to nobody, so no core is spent on a trainer."""
    return bare_rate(meter(batch_size), partial(_bare, form, batch_size, record_files.paths(form)))


def _bare(form: str, batch_size: int | None, paths: list[str]) -> Iterator[Any]:
    elements = chain.from_iterable(record_files.parse(form, path) for path in cycle(paths))
    if batch_size and form == "parquet":
        elements = chain.from_iterable(_parquet_columns(path, batch_size) for path in cycle(paths))
    elif batch_size:
        elements = map(_columns, _lists(elements, batch_size))
    return elements


def _parquet_columns(path: str, batch_size: int) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    for batch in ParquetFile(path).iter_batches(batch_size, use_threads=False):
        yield [column.to_numpy(zero_copy_only=False) for column in batch.columns]


def _columns(rows: list[Any]) -> Any:
    if not isinstance(rows[0], dict):
        return rows
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {k: np.array(v) if isinstance(v[0], int | float) else v for k, v in columns.items()}


def workload(form: str, batch_size: int | None) -> Workload:
    rows = [
        Row("feedline", partial(with_feedline, form, batch_size)),
        Row("ray", partial(with_ray, form, batch_size)),
    ]
    if form == "parquet" and batch_size:
        rows[0] = replace(rows[0], variant="rows, then batch")
        rows.insert(0, Row("feedline", partial(with_feedline_columns, batch_size)))
    if form == "tar":
        rows.append(Row("webdataset", partial(with_webdataset, batch_size)))
    elif form != "tfrecord":
        rows.append(Row("datasets", partial(with_datasets, form, batch_size, WORKERS)))
        rows.append(Row("datasets", partial(with_datasets, form, batch_size, 0), "in-process"))
    rows.append(Row("python", partial(with_bare_loops, form, batch_size), "bare loops"))
    return Workload(
        f"{form}-{'batches' if batch_size else 'rows'}",
        f"from_{form}, {f'in batches of {batch_size}' if batch_size else 'row by row'}; either "
        "target will do",
        rows=rows,
        targets=[
            beats_best_peer(RATE, 1.5),
            Target("feedline / bare loops", ratio(RATE, "feedline", rows[-1].name), at_least=0.9),
        ],
    )


WORKLOADS = [workload(form, size) for form in record_files.FORMATS for size in (None, BATCH_SIZE)]
