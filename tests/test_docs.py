"""The examples in docstrings and in the manual run."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl

ROOT = Path(__file__).parent.parent
NEED_FRAMEWORKS = {"frameworks.md", "from-dataloader.md", "from-tf-data-service.md"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples_in(page) and page.name not in NEED_FRAMEWORKS],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(examples_in(page)))
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(
    "name",
    [
        "pipeline.dataset",
        "pipeline.epochs",
        "pipeline.errors",
        "pipeline.per_process",
        "pipeline.readers.format",
        "pipeline.readers.sources",
        "pipeline.rows",
        "client.loader",
        "cluster",
        "distribute",
    ],
)
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(f"feedline.{name}")
    failed, attempted = doctest.testmod(module, extraglobs={n: getattr(fl, n) for n in fl.__all__})
    assert attempted and not failed


def test_every_public_name_has_an_example():
    methods = [
        getattr(kind, name)
        for kind in (fl.Dataset, fl.DataServiceDataset)
        for name in dir(kind)
        if not name.startswith("_")
    ]
    public = [*(getattr(fl, name) for name in fl.__all__), *methods]
    assert [each for each in public if ">>>" not in (inspect.getdoc(each) or "")] == []
