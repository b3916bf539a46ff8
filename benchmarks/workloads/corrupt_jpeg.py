"""What it costs to turn an indexed pipeline into a stream that drops bad records."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import photos
from systems import feedline
from workload import Figures, Row, Target, Workload, ratio
from workloads import jpeg

# Lanes that fill their batches side by side deliver in longer bursts than an indexed pipeline.
meter = replace(jpeg.meter, warm_up_seconds=2, window_seconds=5)


def decoded(files: list[str]) -> Any:
    return feedline.dataset_class().from_sequence(files).repeat().map(photos.decode)


def corrupt() -> Figures:
    files = photos.paths()
    truncated = Path("truncated.jpg").resolve()
    whole = Path(files[0]).read_bytes()
    truncated.write_bytes(whole[: len(whole) // 2])
    files = [file if index % 100 else str(truncated) for index, file in enumerate(files)]
    return meter(feedline.loader(decoded(files).ignore_errors().batch(photos.BATCH_SIZE)))


def indexed() -> Figures:
    return meter(feedline.loader(decoded(photos.paths()).batch(photos.BATCH_SIZE)))


WORKLOADS = [
    Workload(
        "corrupt-jpeg",
        "map(decode).ignore_errors().batch(64) with one JPEG in a hundred corrupt",
        rows=[Row("feedline", corrupt), Row("feedline", indexed, "indexed")],
        targets=[
            Target("stream / indexed", ratio(meter.unit, "feedline", "feedline indexed"), 0.9)
        ],
    )
]
