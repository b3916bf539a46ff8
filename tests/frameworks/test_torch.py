import collections
import contextlib
import dataclasses
import random
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import toys
from harness import plain, wait_until

import feedline as fl
from feedline.torch import DataLoader, batches, distribute, ranks, to_tensors

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def map_style():
    """Local classes travel by value, as those of a user's script do."""

    class Ragged(torch.utils.data.Dataset):
        def __len__(self):
            return 7

        def __getitem__(self, i):
            return torch.arange(i + 1), {"label": i, "weight": i / 2, "name": f"item {i}"}

    class Fixed(Ragged):
        def __getitem__(self, i):
            return np.full(2, i, np.float32), *Ragged.__getitem__(self, i)[1:]

    class Batched(Ragged):
        def __getitems__(self, indices):
            return [-i for i in indices]

    def pad(items):
        return torch.nn.utils.rnn.pad_sequence([x for x, _ in items], batch_first=True)

    return [
        (Ragged(), {"batch_size": 3, "collate_fn": pad}),
        (Fixed(), {"batch_size": 3}),
        (Fixed(), {"batch_size": 3, "drop_last": True}),
        (Fixed(), {"batch_size": None}),
        (Batched(), {"batch_size": 3}),
        (torch.utils.data.Subset(Fixed(), [5, 1, 2]), {"batch_size": 2}),
        (torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3)), {}),
    ]


def test_map_style_datasets_give_what_pytorch_gives(small_address):
    for dataset, arguments in map_style():
        expected = torch.utils.data.DataLoader(dataset, **arguments)
        with DataLoader(dataset, **arguments, address=small_address) as loader:
            assert len(loader) == len(expected)
            assert repr(list(loader)) == repr(list(expected))


def test_global_generators_vary_on_workers_and_are_left_alone_in_the_trainer(small_address):
    class Noise:
        def __len__(self):
            return 4

        def __getitem__(self, i):
            return torch.rand(()), np.random.random(), random.random()

    def two_epochs(seed):
        with DataLoader(Noise(), 4, seed=seed, address=small_address) as loader:
            return plain([*loader, *loader])

    before = torch.get_rng_state()
    drawn = two_epochs(1)
    assert [np.unique(draws).size for draws in zip(*drawn)] == [8, 8, 8]
    assert drawn == two_epochs(1) != two_epochs(2)
    assert torch.equal(before, torch.get_rng_state())


def test_shuffling_is_new_in_each_epoch_and_follows_set_epoch():
    loader = DataLoader(range(50), 50, shuffle=True, address="inline")
    (first,), (second,) = plain(list(loader)), plain(list(loader))
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    loader.set_epoch(0)
    assert plain(list(loader)) == [first]


def test_tensors_share_the_arrays_memory_and_containers_keep_their_type():
    array = np.arange(6).reshape(2, 3)
    element = {"a": Pair(array, [array.T, "text", 3]), "b": Box(np.float32(2)), "c": None}
    result = to_tensors(element)
    assert result["a"].x.data_ptr() == result["a"].y[0].data_ptr() == array.ctypes.data
    assert result["a"].y[1:] == ["text", 3] and result["c"] is None
    assert result["b"].content.dtype == torch.float32
    assert element["a"].x is array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.arange(3)[::-1], torch.int64),
        (np.arange(3, dtype=">f4"), torch.float32),
        (np.frombuffer(b"abc", np.uint8), torch.uint8),
        (np.arange(3).astype(ml_dtypes.bfloat16), torch.bfloat16),
        (np.zeros((0, 2), bool), torch.bool),
    ],
)
def test_awkward_arrays_become_tensors(array, dtype):
    tensor = to_tensors(array)
    assert (tensor.dtype, tensor.tolist()) == (dtype, array.tolist())


def test_arrays_that_are_not_numbers_stay():
    for array in (np.array(["a"]), np.array([None]), np.array(["2020"], "datetime64[Y]")):
        assert to_tensors(array) is array


def test_a_large_batch_is_not_copied_out_of_shared_memory(small_address):
    dataset = fl.Dataset.range(3).map(lambda i: np.full(1 << 20, i, np.uint8))
    with distribute(dataset, small_address, data_transfer_protocol="shm") as loader:
        tensors = list(loader)
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    for i, tensor in enumerate(tensors):
        assert any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)
        assert tensor.add_(1).unique().tolist() == [i + 1]


def test_accelerate_neither_shards_nor_wraps_a_loader():
    from accelerate import Accelerator

    loader = DataLoader(range(4), address="inline")
    assert Accelerator(cpu=True).prepare(loader) is loader


def test_ranks_come_from_the_environment_before_there_is_a_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="RANK is not set"):
        ranks()
    monkeypatch.setenv("RANK", "1")
    assert list(distribute(fl.Dataset.range(6), "inline")) == [1, 4]
    whole = distribute(fl.Dataset.range(2), "inline", consumer_index=0, num_consumers=1)
    assert list(whole) == [0, 1]


def test_it_is_still_a_loader():
    options = {"consumer_index": 1, "num_consumers": 2, "last_step": "pad"}
    with distribute(fl.Dataset.range(3).batch(1), "inline", **options) as loader:
        assert (
            repr(list(loader.with_padding_flag())) == "[(tensor([1]), False), (tensor([2]), True)]"
        )
        assert (len(loader), loader.epoch) == (2, 1) and loader.stats()["elements"] >= 2
    with pytest.raises(ValueError, match="closed"):
        list(loader)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_what_waits_on_the_device_is_not_in_the_state(kind):
    dataset = toys.batches(kind)
    loader = distribute(dataset, "inline", device="meta", prefetch=4)
    iterator = iter(loader)
    assert next(iterator)["x"].is_meta
    wait_until(lambda: loader.stats()["elements"] >= 4)
    resumed = distribute(dataset, "inline")
    resumed.load_state_dict(loader.state_dict())
    assert [batch["ids"].tolist() for batch in resumed] == toys.epochs(dataset, 1)[0][1:]


def test_pinning_happens_on_a_stream_of_its_own_in_another_thread(monkeypatch):
    """CUDA is faked, so this shows the order of the calls and nothing about a real device."""
    calls = []

    class Stream:
        def __init__(self, device):
            calls.append(("made", threading.current_thread()))

        def synchronize(self):
            calls.append(("synchronized", threading.current_thread()))

    def pin(tensor):
        calls.append(("pinned", threading.current_thread()))
        return -tensor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    loader = distribute(fl.Dataset.range(50).batch(1), "inline", pin_memory=True)
    assert plain(list(loader)) == [[-i] for i in range(50)]
    assert [name for name, _ in calls] == ["made", *["pinned", "synchronized"] * 50]
    assert calls[0][1] is threading.current_thread() is not calls[-1][1]


def test_mistakes_are_named():
    class Lines(torch.utils.data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield "line"

    pipeline = fl.Dataset.range(2)
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        assert list(distribute(pipeline, "inline", pin_memory=True)) == [0, 1]
    with pytest.raises(ValueError, match="no CUDA device"):
        distribute(pipeline, "inline", device="cuda")
    with pytest.raises(ValueError, match="not both"):
        distribute(pipeline, "inline", group=object(), consumer_index=0, num_consumers=1)
    with pytest.raises(TypeError, match="Leave out num_workers"):
        DataLoader(range(2), num_workers=4)
    with pytest.raises(TypeError, match="from_generator"):
        batches(Lines())
    with pytest.raises(TypeError, match="pipeline already"):
        batches(pipeline)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bfloat16])
def test_served_batches_of_large_tensors_are_those_of_torch_stack(address, dtype):
    def image(i):
        return (torch.arange(3 * 80 * 90).reshape(80, 90, 3) + i).to(dtype).permute(2, 0, 1)

    with fl.Dataset.range(6).map(lambda i: (image(i), i)).batch(4).distribute(address) as loader:
        served = list(loader)
    assert [labels.tolist() for _, labels in served] == [[0, 1, 2, 3], [4, 5]]
    for images, labels in served:
        assert images.dtype == dtype and images.is_contiguous()
        assert torch.equal(images, torch.stack([image(i) for i in labels.tolist()]))
