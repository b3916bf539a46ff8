import re

import pytest
from frameworks.launch import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("page", ["frameworks", "from-dataloader", "from-tf-data-service"])
def test_the_samples_of_a_page_run_in_order(page, small_address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_ADDRESS", small_address)
    path = ROOT / "docs" / f"{page}.md"
    text, names = path.read_text(), {"__name__": "__main__"}
    samples = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert samples
    for sample in samples:
        lines_before = "\n" * text.count("\n", 0, sample.start(1))
        exec(compile(lines_before + sample[1], path, "exec"), names)
