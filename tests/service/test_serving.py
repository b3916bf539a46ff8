"""One consumer of a real cluster. The in-process or inline run is the oracle."""

import gc
import itertools
import threading
import time

import numpy as np
import psutil
import pytest
import strategies
from harness import outcomes, plain, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import Tally, stream, with_pid

import feedline as fl
from feedline import Dataset as D
from feedline import status

carriers = pytest.mark.parametrize("carrier", ["shm", "grpc", "tcp"])


def with_array(element):
    n = strategies.number(element)
    return element, np.full(n % 3 * 40_000 + 1, n % 251, np.uint8)


def summary(element):
    return element[0], len(element[1]), int(element[1].min()), int(element[1].max())


@carriers
@given(strategies.indexed)
@settings(max_examples=20)
def test_indexed_pipelines_give_the_in_process_output(address, small_address, carrier, recipe):
    expected = recipe.build().map(with_array).map(summary)
    epochs = [outcomes(expected), outcomes(expected)]
    for cluster in (small_address, address):
        with (
            recipe.build()
            .map(with_array)
            .distribute(cluster, data_transfer_protocol=carrier) as loader
        ):
            assert [outcomes(loader.map(summary)) for _ in epochs] == epochs
            assert loader.stats()["carriers"] in ([carrier], [])


def large_fields(i):
    image = (np.arange(3 * 80 * 90).reshape(3, 80, 90) + i).astype(np.float32)
    return {
        "pair": (image, i),
        "transposed": image.copy().T,
        "cropped": image[:, 5:],
        "big-endian": image.astype(">i4"),
        "mixed": image.astype(np.float64 if i % 2 else np.float32),
        "ragged": np.zeros(9000 + (i == 9)),
    }


@carriers
@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.repeat(2), lambda ds: ds.unbatch()])
def test_batches_of_large_rows_arrive_as_they_stack_in_process(address, job, carrier, then):
    def described(batch):
        arrays = [batch.pop("pair")[0], *batch.values()]
        return [(a.dtype.str, a.shape, a.flags.writeable, hash(a.tobytes())) for a in arrays]

    dataset = then(D.range(14).map(large_fields).batch(4))
    expected = outcomes(dataset.map(described))
    assert any("'ragged'" in str(each) for each in expected)
    options = {"job_name": job, "lanes": 1} if "unbatch" in repr(dataset) else {"job_name": job}
    for trainer in "ab":  # The second is served from the window.
        with dataset.distribute(
            address, trainer_id=trainer, data_transfer_protocol=carrier, **options
        ) as loader:
            assert outcomes(loader.map(described)) == expected


@given(st.one_of(strategies.regrouping, strategies.anything), st.integers(1, 7))
@settings(max_examples=40)
def test_a_streams_order_is_the_same_on_any_number_of_executors(
    address, small_address, recipe, lanes
):
    orders = []
    for cluster in ("inline", small_address, address):
        with recipe.build().distribute(cluster, lanes=lanes) as loader:
            orders.append([outcomes(loader, 400), outcomes(loader, 400)])
    assert orders[0] == orders[1] == orders[2]


@carriers
def test_an_element_and_a_pipeline_of_100_mb(address, small_address, carrier):
    table = np.random.default_rng(0).integers(0, 2**62, 100 * 2**20 // 8)
    dataset = D.range(2).map(lambda i: table[::-1] if i else table[:5].tobytes() * 10**5)
    for cluster in (small_address, address):
        with dataset.distribute(cluster, data_transfer_protocol=carrier) as loader:
            text, array = loader
        assert text == table[:5].tobytes() * 10**5 and np.array_equal(array, table[::-1])


@carriers
@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_compression_changes_nothing(address, carrier, compression):
    dataset = D.range(30).map(with_array)
    with dataset.distribute(
        address, data_transfer_protocol=carrier, compression=compression
    ) as loader:
        found = list(loader)
    assert list(map(summary, found)) == list(dataset.map(summary))
    assert all(array.flags.writeable for _, array in found)


@carriers
def test_holding_every_batch_or_writing_into_one_corrupts_nothing(address, carrier, job):
    dataset = D.range(60).map(lambda i: np.full(200_000, i, np.uint8))
    options = {"job_name": job, "data_transfer_protocol": carrier}
    with dataset.distribute(address, trainer_id="a", **options) as loader:
        held = []
        for batch in loader:
            batch += 100
            held.append(batch[1000:])
        with dataset.distribute(address, trainer_id="b", **options) as other:
            assert [set(np.unique(batch)) for batch in other] == [{i} for i in range(60)]
        list(loader)
    gc.collect()
    assert [set(np.unique(batch)) for batch in held] == [{100 + i} for i in range(60)]


def test_keeping_a_batchs_labels_does_not_keep_its_images(address):
    dataset = D.range(400).map(lambda i: {"image": np.ones(2**20, np.uint8), "label": i}).batch(2)
    with dataset.distribute(address, max_buffer_bytes=16 << 20) as loader:
        before = psutil.Process().memory_info().rss
        labels = [batch["label"] for batch in loader if batch["image"][:, ::4096].all()]
        assert psutil.Process().memory_info().rss - before < 150 << 20
    assert np.concatenate(labels).tolist() == list(range(400))


@pytest.mark.parametrize("form", [lambda ds: ds, stream])
def test_elements_that_suddenly_grow_come_in_smaller_replies(address, form):
    dataset = form(D.range(6100)).map(
        lambda i: np.ones(2**20 if i > 6000 else 1, np.uint8).size + i * 0
    )
    dataset = dataset.map(lambda size: np.ones(size, np.uint8))
    with dataset.distribute(address, max_buffer_bytes=4 << 20, lanes=2) as loader:
        assert sum(array.size for array in loader) == 6001 + 99 * 2**20


@pytest.mark.parametrize("limit", [{"max_buffer_bytes": 5 << 20}, {"max_outstanding_requests": 4}])
def test_a_consumer_that_stops_is_read_ahead_of_only_so_far(address, tmp_path, limit):
    tally = Tally(tmp_path, 0.03)
    dataset = D.range(10**6).map(tally).map(lambda _: np.ones(2**20, np.uint8))
    with dataset.distribute(address, **limit) as loader:
        outcomes(loader.map(len), 10)
        assert len(tally.calls()) <= 10 + 5 + 1


def test_the_next_epoch_is_read_ahead(address, tmp_path):
    tally = Tally(tmp_path)
    with D.range(5).map(tally).distribute(address) as loader:
        assert list(loader) == [0, 1, 2, 3, 4]
        wait_until(lambda: len(tally.calls()) == 10)
        assert list(loader) == [0, 1, 2, 3, 4]
        assert len(tally.calls()) <= 15


def test_dropped_records_are_counted_with_their_epoch(address):
    dataset = D.range(100).map(lambda i: 1 // (i % 10)).ignore_errors(log_warning=False)
    with dataset.distribute(address, lanes=4) as loader:
        assert [(len(list(loader)), loader.stats()["dropped"]) for _ in "ab"] == [
            (90, 10),
            (90, 20),
        ]


def test_leftovers_reach_the_closing_lane_without_being_computed_again(address, tmp_path):
    tally = Tally(tmp_path)
    dataset = stream(D.range(100)).map(tally).batch(32)
    with dataset.distribute(address, lanes=6, job_name="leftovers", trainer_id="a") as loader:
        assert [len(batch) for batch in loader] == [32, 32, 32, 4]
    assert len(tally.calls()) == 100 and len(tally.pids()) == 3


def test_leftovers_that_cannot_travel_are_computed_again(address):
    locks = stream(D.range(10)).map(lambda i: (i, threading.Lock()))
    with locks.batch(4, collate_fn=lambda rows: [row[0] for row in rows]).distribute(
        address, lanes=3
    ) as loader:
        assert sorted(itertools.chain(*loader)) == list(range(10))


@pytest.mark.parametrize("form", [lambda ds: ds, stream])
def test_a_worker_that_joins_in_mid_epoch_takes_part(cluster, form):
    cluster.start()
    dataset = form(D.range(10**6)).map(with_pid)
    with dataset.distribute(cluster.address, task_refresh_interval_hint_ms=10**6) as loader:
        iterator = iter(loader)
        seen = outcomes(iterator, 20)
        cluster.start_worker()
        wait_until(
            lambda: seen.extend(outcomes(iterator, 20)) or len({pid for _, pid in seen}) == 2
        )
    expected = outcomes(form(D.range(10**6)).distribute("inline"), len(seen))
    assert [element for element, _ in seen] == expected


def test_close_is_prompt_and_ends_a_wait_in_another_thread(cluster, tmp_path):
    cluster.start()
    tally, raised = Tally(tmp_path, 600), []
    loader = D.range(9).map(tally).distribute(cluster.address)
    reader = threading.Thread(target=lambda: raised.extend(outcomes(loader, 1)))
    reader.start()
    wait_until(tally.calls)
    began = time.monotonic()
    loader.close()
    reader.join()
    assert time.monotonic() - began < 10
    assert raised == [("failed", "The loader is closed.")]
    assert cluster.status()["jobs"] == []


def test_a_loader_that_is_dropped_leaves_its_job(address, job):
    outcomes(D.range(99).distribute(address, job_name=job, trainer_id="a"), 1)
    gc.collect()
    wait_until(lambda: job not in [each["name"] for each in status.fetch(address, 30)["jobs"]])


def test_later_ops_run_in_the_trainer(address):
    with D.range(10).distribute(address) as loader:
        assert plain(list(loader.filter(lambda x: x % 2).batch(2))) == [[1, 3], [5, 7], [9]]
        assert set(loader.map(lambda _: threading.get_ident())) == {threading.get_ident()}
        assert len(list(loader.repeat(2))) == 20 and loader.epoch == 3


def test_two_passes_of_one_loader_can_be_open_at_once(address):
    dataset = D.range(50).shuffle()
    with dataset.distribute(address) as loader:
        assert list(zip(loader, loader)) == list(zip(dataset, dataset))


def test_the_address_may_come_from_the_environment(address, monkeypatch, job):
    monkeypatch.setenv("FEEDLINE_ADDRESS", address)
    with D.range(3).distribute(job_name=job) as loader:
        assert list(loader) == [0, 1, 2]
        assert job in [each["name"] for each in status.fetch(address, 30)["jobs"]]


def test_a_registered_dataset_is_read_by_its_id(address, job):
    def build(step):
        return stream(D.range(0, 20, step)).batch(3)

    assert fl.register_dataset(address, build(1)) == fl.register_dataset(address, build(1))
    assert (
        fl.register_dataset(address, build(1), job)
        == fl.register_dataset(address, build(1), job)
        == job
    )
    with pytest.raises(fl.ServiceError, match="registered with another pipeline"):
        fl.register_dataset(address, build(2), job)
    with fl.from_dataset_id(address, job) as loader:
        assert plain(list(loader)) == plain(list(build(1).distribute("inline")))
    with pytest.raises(fl.ServiceError, match="has no dataset 'other'"):
        fl.from_dataset_id(address, "other")


def test_target_workers(cluster):
    cluster.start_dispatcher(wait=False)
    workers = [cluster.start_worker("--tag", "a", "--tag", tag, wait=False) for tag in "bc"]
    for worker in workers:
        cluster.wait_for(worker)
    pids = {each["tags"][1]: each["executors"][0]["pid"] for each in cluster.status()["workers"]}
    for form in (lambda ds: ds, stream):
        dataset = form(D.range(10**6)).map(with_pid)
        with dataset.distribute(cluster.address, target_workers=["a", "c"]) as loader:
            assert {pid for _, pid in outcomes(loader, 50)} == {pids["c"]}
    with dataset.distribute(cluster.address, target_workers="local") as loader:
        assert {pid for _, pid in outcomes(loader, 200)} == set(pids.values())
    with pytest.raises(fl.ServiceError, match=r"target_workers=\['gpu'\]: none of the cluster's 2"):
        next(iter(dataset.distribute(cluster.address, target_workers=["gpu"], timeout=1.5)))


def test_processing_mode_off_runs_a_copy_on_each_executor(address):
    with D.range(4).distribute(address, processing_mode="off") as loader:
        assert sorted(loader) == sorted(list(range(4)) * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"consumer_index": 0}, "both consumer_index and num_consumers"),
        ({"consumer_index": 2, "num_consumers": 2}, "consumer_index must be at most 1, not 2"),
        ({"consumer_index": 0, "num_consumers": 2}, "5 elements do not divide among 2 ranks"),
        ({"trainer_id": "a"}, "needs the job_name"),
        ({"job_name": ""}, "job_name must be a string"),
        ({"job_name": "a", "start": "live"}, "is for a trainer_id"),
        ({"jobname": "a"}, "Did you mean 'job_name'"),
        ({"compression": "gzip"}, "compression must be one of None, 'lz4', 'zstd'"),
        ({"lanes": 5000}, "lanes must be at most 1024"),
        ({"target_workers": "gpu"}, "or a list of tags"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"py_modules": ["no_such_module"]}, "no module or path"),
        ({"address": "localhost"}, "HOST:PORT"),
    ],
)
def test_a_bad_option_is_named_at_once(options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        D.range(5).distribute(**{"address": "127.0.0.1:1", **options})


def test_under_world_size_every_rank_reading_everything_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ValueError, match="WORLD_SIZE is 8"):
        D.range(5).distribute("127.0.0.1:1")
    with pytest.raises(ValueError, match="a queue of its own"):
        D.range(5).distribute(job_name="a")
