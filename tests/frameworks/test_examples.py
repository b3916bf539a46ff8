import ast
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from frameworks.launch import ROOT, python, torchrun
from PIL import Image

EXAMPLES = ROOT / "examples"


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_image_classification(tmp_path):
    """33 images are 5 batches: the last is short, and only one rank has a last step."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 11)):
        for channel, name in enumerate(["red", "green", "blue"]):
            (folder := tmp_path / split / name).mkdir(parents=True)
            for i in range(count):
                pixels = rng.integers(0, 100, (24, 32, 3), np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(folder / f"{i}.jpg")
    flags = ["--epochs=3", "--batch-size=8", "--size=16"]
    # No address, so each rank starts a cluster of its own, as on a first try.
    printed = torchrun(2, EXAMPLES / "image_classification.py", tmp_path, *flags).stdout
    assert re.findall(r"of (\d+) correct", printed) == ["33"] * 3
    assert "epoch 2: 33 of 33 correct" in printed


def test_pretrain(small_address, tmp_path):
    texts = [f"Page {i} says that {i} and {i} make {2 * i}. " * (1 + i % 3) for i in range(400)]
    for part in range(2):
        lines = [json.dumps({"text": text}) for text in texts[part:200:2]]
        (tmp_path / f"{part}.jsonl").write_text("\n".join(lines))
    table = pyarrow.table({"text": [text.upper() for text in texts[200:]]})
    pyarrow.parquet.write_table(table, tmp_path / "books.parquet", row_group_size=50)

    def losses(ranks, checkpoint, steps):
        paths = [tmp_path / name for name in ("*.jsonl", "*.parquet", checkpoint)]
        flags = [f"--steps={steps}", "--save-every=4", "--length=16", "--batches-per-step=2"]
        run = torchrun(ranks, EXAMPLES / "pretrain.py", *paths, *flags, address=small_address)
        return {int(n): float(x) for n, x in re.findall(r"step (\d+): loss (\S+)", run.stdout)}

    # The checkpoint is of step 4, so the first run's later steps are what a resumed one must give.
    two_ranks, one_rank = losses(2, "run.pt", 7), losses(1, "run.pt", 7)
    assert one_rank == pytest.approx({step: two_ranks[step] for step in (5, 6, 7)}, abs=1e-3)
    assert two_ranks[7] < two_ranks[1] - 1


def test_length_buckets(small_address, tmp_path):
    lengths = np.random.default_rng(0).choice([10, 50, 200], (2, 250), p=[0.65, 0.25, 0.1])
    for part, sizes in enumerate(lengths):
        (tmp_path / f"{part}.txt").write_text("".join("ab" * (n // 2) + "\n" for n in sizes))
    run = torchrun(2, EXAMPLES / "length_buckets.py", tmp_path / "*.txt", address=small_address)
    steps = list(map(ast.literal_eval, re.findall(r"shapes (\[.*\])", run.stdout)))
    assert len(steps) > 10 and all(first[1] == second[1] for first, second in steps)
    assert {(64, 16), (16, 64), (4, 256)} <= {first for first, _ in steps}


def test_sweep():
    printed = python(EXAMPLES / "sweep.py", 0.01, 0.5).stdout
    trials = sorted(re.findall(r"rate (\S+): loss (\S+), (\d+) of 200", printed))
    (_, slow, first_hits), (_, fast, second_hits) = trials
    assert float(fast) < float(slow) / 2
    assert 150 <= int(first_hits) + int(second_hits) <= 200


def test_shared_job():
    """tests/deploy runs it as two ranks."""
    printed = python(EXAMPLES / "shared_job.py", "--epochs=1").stdout
    assert f"512 clips whose numbers add up to {sum(range(512))}," in printed
