"""JPEG files of a typical training size, and the one function that every system decodes them by."""

import os
import random
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER_VARIABLE = "BENCHMARK_PHOTOS"
COUNT = 200
WIDTH, HEIGHT = 500, 375
DECODED_SIZE = (224, 224)
BATCH_SIZE = 64


def paths() -> list[str]:
    """The files, which the first trial to need them writes for the whole run."""
    files = [Path(os.environ[FOLDER_VARIABLE], f"{index:03}.jpg") for index in range(COUNT)]
    if not files[-1].exists():
        _write_crops(files)
    return [str(file) for file in files]


def decode(path: str) -> np.ndarray:
    with Image.open(path) as image:
        return np.array(image.convert("RGB").resize(DECODED_SIZE, Image.Resampling.BILINEAR))


def decode_nth(files: Sequence[str], index: int) -> np.ndarray:
    return decode(files[index % len(files)])


def _write_crops(files: Sequence[Path]) -> None:
    # Real photographs, because noise and flat colour decode at quite other speeds. They are found
    # without importing scikit-learn, which would add to the trial's memory.
    sklearn = find_spec("sklearn")
    if sklearn is None or sklearn.origin is None:
        raise ModuleNotFoundError("The photographs come from scikit-learn. Install it.")
    folder = Path(sklearn.origin).parent / "datasets" / "images"
    originals = [Image.open(path) for path in sorted(folder.glob("*.jpg"))]
    rng = random.Random(0)
    for index, file in enumerate(files):
        original = originals[index % len(originals)]
        left, top = rng.randrange(original.width - WIDTH), rng.randrange(original.height - HEIGHT)
        original.crop((left, top, left + WIDTH, top + HEIGHT)).save(file, quality=90)
