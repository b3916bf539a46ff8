import json

import pytest
from frameworks import toys
from frameworks.launch import TESTS, torchrun

PROGRAM = TESTS / "frameworks/programs/two_ranks.py"


@pytest.mark.parametrize("framework", ["torch", "lightning", "huggingface"])
def test_a_run_killed_inside_an_epoch_resumes_to_the_same_end(framework, small_address, tmp_path):
    launch = (2, PROGRAM, framework, tmp_path)
    first = torchrun(*launch, "unbroken", "killed", address=small_address, check=False)
    assert "SIGKILL" in first.stderr and not list(tmp_path.glob("killed-*")), first.stderr
    torchrun(*launch, "resumed", address=small_address)

    job = toys.epochs(toys.batches("stream", 13), 3, lanes=3)
    weights = []
    for rank in range(2):
        unbroken, resumed = (
            json.loads((tmp_path / f"{run}-{rank}.json").read_text())
            for run in ("unbroken", "resumed")
        )
        assert unbroken["seen"] == toys.flat(epoch[rank:12:2] for epoch in job)
        assert resumed["seen"] == unbroken["seen"][8:]
        weights += [unbroken["weights"], resumed["weights"]]
    assert weights == [weights[0]] * 4
