"""What only a real CUDA device can show. Run these by themselves on a machine that has one."""

import os
import shutil

import numpy as np
import pytest

import feedline as fl

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a CUDA device")


def batches(count):
    return fl.Dataset.range(4 * count).map(lambda i: {"x": np.full(1 << 18, i, np.int32)}).batch(4)


@pytest.mark.parametrize("carrier", ["shm", "grpc"])
def test_a_busy_device_sees_every_batch_unchanged(address, carrier):
    torch = pytest.importorskip("torch")
    from feedline.torch import distribute

    load, sums = torch.ones(4096, 4096, device="cuda"), []
    with distribute(batches(300), address, device="cuda", data_transfer_protocol=carrier) as loader:
        for batch in loader:
            load @ load  # The sum below runs long after the loop has let go of its batch.
            sums.append(batch["x"].sum(dim=1))
    assert torch.cat(sums).tolist() == [i << 18 for i in range(1200)]


def test_pinned_batches_resume_from_the_last_one_handed_out(address):
    pytest.importorskip("torch")
    from feedline.torch import distribute

    with distribute(batches(5), address, pin_memory=True) as loader:
        assert next(iter(loader))["x"].is_pinned()
        state = loader.state_dict()
    with distribute(batches(5), address, device="cuda") as loader:
        loader.load_state_dict(state)
        assert [int(batch["x"][0, 0]) for batch in loader] == [4, 8, 12, 16]


def test_executors_see_no_device(address):
    torch = pytest.importorskip("torch")
    devices = fl.Dataset.range(1).map(lambda _: torch.cuda.device_count())
    assert torch.cuda.device_count() and list(devices.distribute(address)) == [0]


def test_jax_batches_are_on_the_device_and_resume_through_orbax(address, tmp_path):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax, orbax = pytest.importorskip("jax"), pytest.importorskip("orbax.checkpoint")
    from feedline.jax import distribute

    sharding = jax.sharding.SingleDeviceSharding(jax.devices("gpu")[0])
    checkpointer = orbax.Checkpointer(orbax.JsonCheckpointHandler())
    with distribute(batches(5), address, sharding=sharding) as loader:
        assert next(iter(loader))["x"].sharding == sharding
        checkpointer.save(tmp_path / "data", args=orbax.args.JsonSave(loader.get_state()))
    with distribute(batches(5), address, sharding=sharding) as loader:
        loader.set_state(checkpointer.restore(tmp_path / "data"))
        assert [int(batch["x"][0, 0]) for batch in loader] == [4, 8, 12, 16]
