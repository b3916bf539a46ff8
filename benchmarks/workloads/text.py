"""A language model's input: two corpora mixed by weight, tokenized, packed and batched."""

import sysconfig
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from measure import Meter, bare_rate
from systems import feedline, grain, ray
from workload import Figures, Row, Target, Workload, beats_best_peer, ratio

TOKENIZER = "openai-community/gpt2", "tokenizer.json"
WEIGHTS = [0.7, 0.3]
DOCUMENT_LINES = 100
LENGTH = 1024
BATCH_SIZE = 32

meter = Meter("tokens/s", per_element=BATCH_SIZE * LENGTH, warm_up_seconds=2)


@cache
def corpora() -> list[list[str]]:
    """Prose and code that every Python has, cut into documents of about 4 KB."""
    from pydoc_data.topics import topics

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = "".join(topics.values()), "".join(m.read_text(errors="replace") for m in modules)
    return [
        ["".join(lines[i : i + DOCUMENT_LINES]) for i in range(0, len(lines), DOCUMENT_LINES)]
        for lines in (text.splitlines(keepends=True) for text in texts)
    ]


@cache
def tokenizer() -> Any:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from tokenizers import Tokenizer, set_max_threads

    set_max_threads(1)  # The processes already fill the cores.
    file = try_to_load_from_cache(*TOKENIZER) or hf_hub_download(*TOKENIZER)
    return Tokenizer.from_file(file).compile()


def tokenize(document: str) -> np.ndarray:
    return np.from_dlpack(tokenizer().encode(document).ids_dlpack)


def mixed_documents(seed: int, size: int) -> list[str]:
    """The mix by hand, for the systems that run no op for it."""
    rng = np.random.default_rng(seed)
    chosen = [corpora()[i] for i in rng.choice(len(WEIGHTS), size, p=WEIGHTS).tolist()]
    return [c[int(u * len(c))] for c, u in zip(chosen, rng.random(size).tolist())]


def with_feedline() -> Figures:
    dataset = feedline.dataset_class()
    sources = [dataset.from_sequence(corpus).shuffle().repeat() for corpus in corpora()]
    tokens = dataset.sample_from_datasets(sources, WEIGHTS).map(tokenize)
    return meter(feedline.loader(tokens.pack(LENGTH).batch(BATCH_SIZE)))


def with_grain() -> Figures:
    dataset = grain.dataset_class()
    sources = [dataset.source(corpus).shuffle(0).repeat() for corpus in corpora()]
    rows = grain.packed(dataset.mix(sources, WEIGHTS).map(tokenize), LENGTH)
    return meter(grain.served(rows.batch(BATCH_SIZE), buffer_size=8))


def with_ray() -> Figures:
    """Ray Data has no packing op, so each task mixes, tokenizes and packs a block with NumPy."""

    def make_columns(indices: list[int]) -> dict[str, np.ndarray]:
        sequences = list(map(tokenize, mixed_documents(indices[0], len(indices))))
        tokens = np.concatenate(sequences)
        tokens = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
        starts = np.zeros(tokens.size + 1, bool)
        starts[np.cumsum(list(map(len, sequences))).clip(max=tokens.size)] = True
        starts[::LENGTH] = True
        starts, column = starts[:-1].reshape(tokens.shape), np.arange(LENGTH, dtype=np.int32)
        return {
            "tokens": tokens,
            "segment_ids": starts.cumsum(1, np.int32),
            "positions": column - np.maximum.accumulate(starts * column, 1),
        }

    dataset = ray.pipeline(make_columns, block_size=4096)
    dataset.context.op_resource_reservation_enabled = False  # Else cores idle between tasks.
    return ray.measure(meter, dataset.iter_batches(batch_size=BATCH_SIZE, prefetch_batches=4))


def bare_batches() -> Iterator[None]:
    """Yields whenever the tokenizer has made a batch's worth of tokens."""
    encode, tokens = tokenizer().encode, 0
    for seed in count():
        for document in mixed_documents(seed, 4096):
            tokens += len(encode(document))
            if tokens >= meter.per_element:
                tokens -= meter.per_element
                yield


WORKLOADS = [
    Workload(
        "text",
        "mix, tokenize with GPT-2's tokenizer, pack to 1024 and batch; either target will do",
        rows=[
            Row("feedline", with_feedline),
            Row("grain", with_grain),
            Row("ray", with_ray),
            Row("python", lambda: bare_rate(meter, bare_batches), "bare tokenizer"),
        ],
        targets=[
            beats_best_peer(meter.unit, 2),
            Target(
                "feedline / bare tokenizer",
                ratio(meter.unit, "feedline", "python bare tokenizer"),
                at_least=0.95,
            ),
        ],
    )
]
