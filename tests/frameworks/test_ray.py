"""Pools on one real Ray cluster, of a single node with three CPUs."""

import doctest
import gc
import os
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
from harness import is_gone, outcomes, tree, wait_until
from probes import Tally

import feedline as fl
from feedline import status

# Ray reads these as it is imported. Despite its name, the second keeps Ray on loopback on Linux.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import ray

import feedline.ray
from feedline.ray import WorkerPool

pytestmark = pytest.mark.xdist_group("ray")  # One cluster for all of them.

CPUS = 3

DRIVER = """
import sys, ray
from feedline.ray import WorkerPool
ray.init(address=sys.argv[1], log_to_driver=False)
pool = WorkerPool(1)
print(pool.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def ray_cluster(own_key):
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Even with the dashboard and usage statistics off, Ray would start the dashboard's
        # process, which probes the cloud providers' metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            context = ray.init(
                address="local",
                num_cpus=CPUS,
                object_store_memory=80 << 20,
                include_dashboard=False,
                _temp_dir=folder,
            )
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield context.address_info
        finally:
            ray.shutdown()


def workers(address):
    return status.fetch(address, 30)["workers"]


def actors(address):
    return [psutil.Process(worker["pid"]).parent() for worker in workers(address)]


def processes_of(address):
    """The actors, their workers and their executors."""
    return [process for actor in actors(address) for process in tree(actor.pid)]


def wait_until_gone(processes):
    assert processes
    wait_until(lambda: all(is_gone(process.pid) for process in processes))


def wait_for_free_cpus(count):
    wait_until(lambda: ray.available_resources().get("CPU", 0) == count)


def test_a_job_is_exact_through_resizes_and_kills(ray_cluster, tmp_path):
    tally = Tally(tmp_path)
    noisy = fl.Dataset.range(10**6).shuffle().random_map(lambda i, rng: i + rng.random())
    expected = iter(noisy.batch(2))
    with WorkerPool(1) as pool:
        with noisy.map(tally).batch(2).distribute(pool.address, max_buffer_bytes=2000) as loader:
            found = iter(loader)

            def read_until_every_worker_has_served(count):
                def served():
                    assert outcomes(found, 50) == outcomes(expected, 50)
                    pids = {str(e["pid"]) for w in workers(pool.address) for e in w["executors"]}
                    return len(pids) == count and pids <= set(tally.path.read_text().split())

                wait_until(served)

            read_until_every_worker_has_served(1)
            pool.resize(2)
            assert len(workers(pool.address)) == pool.size == 2
            read_until_every_worker_has_served(2)

            actor, other = actors(pool.address)
            killed = tree(actor.pid) + other.children(recursive=True)
            other.children()[0].kill()  # Only the worker, of this one.
            actor.kill()
            wait_until_gone(killed)
            read_until_every_worker_has_served(2)

            everything = processes_of(pool.address)
            pool.resize(1)
            assert len(workers(pool.address)) == pool.size == 1
            read_until_every_worker_has_served(1)
        everything += [p for p in psutil.Process().children() if "dispatcher" in p.cmdline()]
    wait_until_gone(everything)
    wait_for_free_cpus(CPUS)
    with pytest.raises(fl.ServiceError, match="closed"):
        pool.resize(1)


def test_a_pool_joins_a_dispatcher_reserves_cpus_and_hides_the_key(ray_cluster, cluster, own_key):
    cluster.start_dispatcher()
    with WorkerPool(1, processes=2, dispatcher=cluster.address, flags=["--tag", "mine"]) as pool:
        [worker] = cluster.status()["workers"]
        assert "mine" in worker["tags"] and len(worker["executors"]) == 2
        wait_for_free_cpus(CPUS - 2)
        environment = psutil.Process(worker["executors"][0]["pid"]).environ()
        assert environment["OMP_NUM_THREADS"] == "1"

        copy, secret = Path(environment["FEEDLINE_CREDENTIALS"]), own_key.private.split(b"\n")[1]
        assert copy != own_key.path and secret in copy.read_bytes()
        assert stat.S_IMODE(copy.stat().st_mode) == 0o600 and copy.stat().st_nlink == 0
        for process in processes_of(pool.address):
            assert secret.decode() not in str([process.cmdline(), process.environ()])

        pool.resize(2, wait=False)  # There is no room for this one, so it is the one to go.
        pool.resize(1)
        assert [each["id"] for each in cluster.status()["workers"]] == [worker["id"]]
    assert not copy.exists()
    files = [path for path in Path(ray_cluster["session_dir"]).rglob("*") if path.is_file()]
    assert files and not [path for path in files if secret in path.read_bytes()]
    assert cluster.status()["workers"] == []


def test_shrinking_lets_a_read_finish(ray_cluster, tmp_path):
    began = tmp_path / "began"

    def outlast_the_workers_leaving(address):
        began.touch()
        while status.fetch(address, 30)["workers"]:
            pass
        return "finished"

    with WorkerPool(1) as pool, ThreadPoolExecutor() as threads:
        dataset = fl.Dataset.from_sequence([pool.address]).map(outlast_the_workers_leaving)
        with dataset.distribute(pool.address, timeout=20) as loader:
            reading = threads.submit(next, iter(loader))
            wait_until(began.exists)
            pool.resize(0)
            assert reading.result() == "finished"


def test_nothing_outlives_a_killed_driver(ray_cluster):
    command = [sys.executable, "-P", "-c", DRIVER, ray_cluster["address"]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        everything = processes_of(driver.stdout.readline().decode().strip()) + tree(driver.pid)
        assert len(everything) == 5  # An actor, a worker, an executor, the driver, a dispatcher.
        driver.send_signal(signal.SIGKILL)
    wait_until_gone(everything)


def test_a_pool_that_is_too_large_says_why_and_a_forgotten_one_ends(ray_cluster):
    pool = WorkerPool(0, processes=2, timeout=0.1)
    wait_for_free_cpus(CPUS)
    with pytest.raises(fl.ServiceError, match=r"of 2 workers\. Each needs 2 CPUs on one node"):
        pool.resize(2)
    wait_for_free_cpus(CPUS - 2)
    del pool
    gc.collect()
    wait_for_free_cpus(CPUS)


def test_a_worker_that_cannot_start_is_an_error(ray_cluster):
    with pytest.raises(fl.ServiceError, match="exited with code 2"):
        WorkerPool(1, flags=["--no-such-flag"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers must be at least 0"),
        ({"processes": 0}, "processes must be at least 1"),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"flags": "--tag a"}, "list of strings"),
        ({"dispatcher": "head"}, "HOST:PORT"),
        ({"actor_options": {"lifetime": "detached"}}, "sets lifetime itself"),
    ],
)
def test_bad_arguments_are_named(ray_cluster, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        WorkerPool(**{"workers": 1, **options})


def test_a_dispatcher_on_loopback_is_refused_for_several_nodes(ray_cluster, monkeypatch):
    nodes = [*ray.nodes(), {"Alive": True, "NodeManagerAddress": "127.0.0.2"}]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    with pytest.raises(fl.ServiceError, match="Other Ray nodes cannot reach"):
        WorkerPool(0, dispatcher="localhost:5050", timeout=1)


def test_a_pool_does_not_start_a_ray_cluster(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(fl.ServiceError, match=r"Call ray\.init\(\) first"):
        WorkerPool(1)


def test_the_docstring_gives_what_it_shows(ray_cluster):
    failed, attempted = doctest.testmod(feedline.ray, extraglobs={"Dataset": fl.Dataset})
    assert attempted and not failed
