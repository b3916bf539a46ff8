import json

import jax
import numpy as np
import pytest
from frameworks import toys
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl
from feedline.jax import distribute


@pytest.fixture
def sharding():
    return NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec("data"))


def test_batches_are_split_over_the_devices(sharding):
    dataset = fl.Dataset.range(4).map(lambda i: {"id": i, "name": str(i)}).batch(4)
    (batch,) = distribute(dataset, "inline", sharding=sharding)
    assert [shard.data.tolist() for shard in batch["id"].addressable_shards] == [[0, 1], [2, 3]]
    assert batch["name"] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("through", [lambda loader, _: loader, lambda _, iterator: iterator])
def test_get_state_and_set_state_resume_after_prefetching(through, sharding):
    dataset = toys.batches("stream")
    loader, resumed = (distribute(dataset, "inline", sharding=sharding) for _ in range(2))
    iterator, rest = iter(loader), iter(resumed)
    next(iterator), next(iterator)
    through(resumed, rest).set_state(json.loads(json.dumps(through(loader, iterator).get_state())))
    assert [batch["ids"].tolist() for batch in rest] == toys.epochs(dataset, 1)[0][2:]


def test_each_process_is_a_rank(monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 2)
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    assert list(distribute(fl.Dataset.range(6), "inline")) == [2, 5]


def test_a_cluster_starts_without_the_fork_that_jax_warns_of(recwarn):
    jax.numpy.zeros(1).block_until_ready()
    with fl.LocalCluster(workers=1) as cluster:
        assert list(distribute(fl.Dataset.range(2), cluster.address)) == [0, 1]
    assert not [warning for warning in recwarn if "fork" in str(warning.message)]


def test_a_device_is_not_taken_for_a_sharding():
    with pytest.raises(TypeError, match="NamedSharding"):
        distribute(fl.Dataset.range(2), "inline", sharding=jax.devices()[0])
