"""`feedline demo`: photographs from a local cluster to two trainers that share one job."""

import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from rich.console import Console
from rich.progress import Progress

from feedline.cluster import LocalCluster
from feedline.cores import usable_cores
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.errors import ServiceError

_BATCH = 32
_SIDE = 224
_TRAINERS = 2


def _photographs(folder: Path | None) -> Dataset:
    needed = {"cv2": "opencv-python-headless", "PIL": "pillow", "simplejpeg": "simplejpeg"}
    needed |= {} if folder else {"sklearn": "scikit-learn"}
    if missing := [name for module, name in needed.items() if not importlib.util.find_spec(module)]:
        raise ServiceError(f"The demo needs: pip install {' '.join(missing)}")
    if folder is None:
        spec = importlib.util.find_spec("sklearn")  # Importing it would take a second.
        folder = Path(str(spec and spec.origin)).parent / "datasets" / "images"
    paths = sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not (paths := [path for path in paths if path.is_file() and path.name[0] != "."]):
        raise ServiceError(f"There is no .jpg or .jpeg file in {folder}.")
    return Dataset.list_files(paths)


def run(folder: Path | None, images: int) -> None:
    console, files = Console(highlight=False, markup=False), _photographs(folder)
    from feedline.images import random_resized_crop  # Its packages are now known to be there.

    paths = files.repeat().take(images)
    dataset = paths.shuffle().random_map(random_resized_crop(_SIDE)).batch(_BATCH)
    console.print(f"{images} images, from {len(files)} photographs: shuffle, decode, crop, batch.")

    with LocalCluster() as cluster, Progress(console=console) as progress:

        def consume(name: str, source: Dataset) -> list[int]:
            task = progress.add_task(name, total=len(source))
            try:
                return [
                    xxhash.xxh3_64_intdigest(b.data) for b in progress.track(source, task_id=task)
                ]
            except OSError as error:
                raise ServiceError(
                    "\n".join([str(error), *getattr(error, "__notes__", ())])
                ) from None

        def train(rank: int) -> list[int]:
            ranks = {"consumer_index": rank, "num_consumers": _TRAINERS, "last_step": "uneven"}
            with dataset.distribute(cluster.address, job_name="demo", **ranks) as loader:
                return consume(f"Trainer {rank}", loader)

        began = time.perf_counter()
        with ThreadPoolExecutor(_TRAINERS) as trainers:
            served = list(trainers.map(train, range(_TRAINERS)))
        between = time.perf_counter()
        expected = consume("In process", dataset)
        ended = time.perf_counter()

    rate, alone = images / (between - began), images / (ended - between)
    console.print(
        f"{rate:,.0f} images/s from {usable_cores()} executors; {alone:,.0f}/s in process."
    )
    if served != [expected[rank::_TRAINERS] for rank in range(_TRAINERS)]:
        raise ServiceError("The trainers' batches differ from the in-process run's. This is a bug.")
    console.print(f"All {len(expected)} batches are identical to the in-process run's, in order.")
