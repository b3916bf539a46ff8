"""Importing the optional packages that some formats need."""

import importlib
from typing import Any

_NEEDS = {
    "google_crc32c": ("TFRecord", "google-crc32c", "tfrecord"),
    "pyarrow": ("Parquet", "pyarrow", "parquet"),
    "zstandard": ("zstd", "zstandard", "zstd"),
}


def require(module: str) -> Any:
    top = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        files, package, extra = _NEEDS[top]
        raise ModuleNotFoundError(
            f"Reading {files} files needs the package {package}, in the trainer and on every "
            f'worker: pip install "feedline[{extra}]".',
            name=top,
        ) from error
