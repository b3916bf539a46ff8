"""The peers that only read files: Hugging Face's streaming datasets, and webdataset."""

import os
from typing import Any


def datasets(form: str, paths: list[str]) -> Any:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=os.getcwd())
    from datasets import load_dataset

    builder = "json" if form == "jsonl" else form
    return load_dataset(builder, data_files=paths, split="train", streaming=True)


def webdataset(paths: list[str]) -> Any:
    from webdataset import WebDataset

    return WebDataset(paths, shardshuffle=False).repeat()
