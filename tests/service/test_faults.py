import contextlib
import ctypes
import logging
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import chaos
import psutil
import pytest
from harness import free_port, is_gone, outcomes, signal_tree, tree, wait_until
from probes import Tally, stream

import feedline as fl
from feedline import Dataset as D
from feedline.client import patience
from feedline.transport.channels import PING_SECONDS, PING_TIMEOUT_SECONDS

forms = pytest.mark.parametrize(
    "form",
    [lambda ds: ds, lambda ds: stream(ds).shuffle(50).batch(7).unbatch()],
    ids=["indexed", "stream"],
)
SMALL_READS = {"max_buffer_bytes": 50_000}


def expected(dataset, **options):
    return outcomes(dataset.distribute("inline", **options))


@forms
def test_killed_workers_and_executors_change_nothing(cluster, form):
    workers = cluster.start(workers=2)
    dataset = form(D.range(20_000).shuffle())
    with dataset.distribute(cluster.address, lanes=6, **SMALL_READS) as loader:
        iterator = iter(loader)
        found = outcomes(iterator, 5000)
        workers[0].kill()
        found += outcomes(iterator, 5000)
        tree(workers[1].pid)[1].kill()
        found += outcomes(iterator)
    assert found == expected(dataset, lanes=6)


def test_a_worker_drains_on_sigterm(cluster, tmp_path):
    leaving, _ = cluster.start(workers=2)
    tally = Tally(tmp_path, 0.01)
    with D.range(300).map(tally).distribute(cluster.address, job_name="a") as loader:
        iterator = iter(loader)
        found = outcomes(iterator, 50)
        leaving.terminate()
        assert sorted(found + outcomes(iterator)) == list(range(300))
    assert leaving.wait(60) == 0 and len(tally.calls()) == 300
    assert len(cluster.status()["workers"]) == 1


def test_a_frozen_executor_is_found_and_a_function_that_holds_the_gil_is_not(cluster, tmp_path):
    cluster.start_dispatcher(wait=False)
    for worker in [cluster.start_worker("--tag", tag, wait=False) for tag in ("frozen", "slow")]:
        cluster.wait_for(worker)
    pids = {each["tags"][0]: each["executors"][0]["pid"] for each in cluster.status()["workers"]}
    seconds = int(os.environ.get("HOLD_GIL_SECONDS", 2 * (PING_SECONDS + PING_TIMEOUT_SECONDS)))
    tally = Tally(tmp_path)
    holding = D.range(2).map(tally).map(lambda i: ctypes.PyDLL(None).sleep(i * seconds))
    dataset = stream(D.range(5000))
    with (
        holding.distribute(
            cluster.address, target_workers=["slow"], job_name="a", trainer_id="a", timeout=5
        ) as slow,
        dataset.distribute(
            cluster.address,
            target_workers=["frozen"],
            lanes=2,
            data_transfer_protocol="tcp",
            **SMALL_READS,
        ) as loader,
    ):
        waiting, iterator = iter(slow), iter(loader)
        found = outcomes(iterator, 100)
        assert next(waiting) == 0
        os.kill(pids["frozen"], signal.SIGSTOP)
        assert found + outcomes(iterator) == expected(dataset, lanes=2)
        assert list(waiting) == [0]
    assert is_gone(pids["frozen"]) and tally.calls() == [(pids["slow"], 0), (pids["slow"], 1)]


@pytest.mark.parametrize("how", ["segfault", "exit in a generator"])
def test_a_record_that_crashes_its_executor_fails_at_its_position(cluster, tmp_path, how):
    cluster.start(processes=2)
    tally = Tally(tmp_path)

    def decode(i):
        if i == 70:
            tally(i)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0) if how == "segfault" else sys.exit(3)
        return i

    bystander = iter(stream(D.range(3000)).distribute(cluster.address, **SMALL_READS))
    others = outcomes(bystander, 10)
    options = {"job_name": "crashing", "trainer_id": "a"}
    if how == "segfault":
        iterator = iter(D.range(200).map(decode).distribute(cluster.address, **options))
        assert outcomes(iterator, 70) == list(range(70))
        with pytest.raises(
            fl.CrashError, match=r"(?s)three times.*map\(decode\), on record 70 of range"
        ):
            next(iterator)
        assert list(iterator) == list(range(71, 200))
    else:
        dataset = (
            D.range(4).flat_map(lambda n: map(decode, range(50 * n, 50 * n + 50))).ignore_errors()
        )
        assert sorted(dataset.distribute(cluster.address, **options)) == [
            *range(70),
            *range(100, 200),
        ]
    assert 3 <= len(tally.calls()) <= 5  # The news of the third crash may come late.
    assert sorted(others + outcomes(bystander)) == list(range(3000))


def test_a_pipeline_that_crashes_as_it_loads_is_an_error(cluster):
    class Bomb:
        def __reduce__(self):
            return os._exit, (1,)

    cluster.start()
    with pytest.raises(fl.ServiceError, match="Loading the pipeline crashes"):
        list(D.from_sequence([Bomb()]).distribute(cluster.address))
    assert list(D.range(3).distribute(cluster.address)) == [0, 1, 2]


def test_a_record_that_fails_once_and_succeeds_in_a_replay_is_raised(cluster, tmp_path):
    (worker,) = cluster.start()
    flag = tmp_path / "flag"
    flag.touch()

    def flaky(i):
        if i == 20 and flag.exists():
            raise OSError("the disk hiccuped")
        return i

    dataset = D.range(10**5).map(flaky).ignore_errors().shuffle(5000)
    with dataset.distribute(cluster.address, lanes=1, **SMALL_READS) as loader:
        iterator = iter(loader)
        found = outcomes(iterator, 100)
        flag.unlink()
        tree(worker.pid)[1].kill()
        with pytest.raises(fl.DivergenceError):
            found.extend(iterator)
    flag.touch()
    assert found == outcomes(dataset, len(found))


@pytest.mark.parametrize("journal", ["kept", "lost", "torn"])
def test_ranks_read_on_while_the_dispatcher_is_down_and_rejoin_it(cluster, journal):
    (worker,) = cluster.start()
    dataset = stream(D.range(9000).shuffle())
    options = {"consumer_index": 0, "num_consumers": 1, "lanes": 3, **SMALL_READS}
    with dataset.distribute(cluster.address, job_name="a", **options) as loader:
        iterator = iter(loader)
        found = outcomes(iterator, 100)
        cluster.kill_dispatcher()
        found += outcomes(iterator, 3000)
        if journal == "torn":
            log = cluster.folder / "journal" / "journal.sqlite-wal"
            os.truncate(log, log.stat().st_size - 1000)
        cluster.start_dispatcher("another" if journal == "lost" else "journal", wait=False)
        worker.kill()
        cluster.start_worker()
        assert found + outcomes(iterator) == expected(dataset, **options)
        ((name, consumers),) = [(job["name"], job["consumers"]) for job in cluster.status()["jobs"]]
        assert name == "a" and len(consumers) == 1


def test_a_queue_outlives_a_restart_and_says_so_when_the_journal_is_lost(cluster):
    cluster.start()
    kept = fl.register_dataset(cluster.address, D.range(3000))
    with fl.from_dataset_id(cluster.address, kept, job_name="a", **SMALL_READS) as loader:
        iterator = iter(loader)
        found = outcomes(iterator, 500)
        cluster.kill_dispatcher()
        cluster.start_dispatcher(wait=False)
        assert found + outcomes(iterator) == list(range(3000))
        iterator = iter(loader)
        next(iterator)
        cluster.kill_dispatcher()
        cluster.start_dispatcher("another", wait=False)
        with pytest.raises(fl.ServiceError, match="has lost job 'a'"):
            list(iterator)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
def test_a_full_disk_under_the_journal_loses_nothing_and_spares_running_jobs(cluster):
    cluster.start()
    ranked = iter(D.range(10**6).distribute(cluster.address))
    queued = D.range(3000).distribute(cluster.address, job_name="a", timeout=30, **SMALL_READS)
    iterator = iter(queued)
    found = [next(ranked), *outcomes(iterator, 100)][1:]
    limit = resource.prlimit(
        cluster.dispatcher.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY)
    )
    with pytest.raises(fl.ServiceError, match="cannot write its journal"):
        fl.register_dataset(cluster.address, D.range(5), timeout=2)
    assert outcomes(ranked, 100_000) == list(range(1, 100_001))
    resource.prlimit(cluster.dispatcher.pid, resource.RLIMIT_FSIZE, limit)
    found += outcomes(iterator, 500)
    cluster.kill_dispatcher()
    cluster.start_dispatcher(wait=False)
    assert found + outcomes(iterator) == list(range(3000))


def test_trainers_and_workers_may_start_before_the_dispatcher(cluster, caplog, monkeypatch):
    monkeypatch.setattr(patience, "TROUBLE_SECONDS", 0)
    worker = cluster.start_worker(wait=False)
    wait_until(lambda: "Waiting for the dispatcher" in worker.log.read_text())

    class StartWhenToldWhy(logging.Handler):
        def emit(self, record):
            if f"the dispatcher at {cluster.address}" in record.getMessage():
                cluster.start_dispatcher(wait=False)

    monkeypatch.setattr(logging.getLogger("feedline"), "handlers", [StartWhenToldWhy()])
    assert list(D.range(3).distribute(cluster.address)) == [0, 1, 2]


def test_what_is_out_of_reach_is_named(cluster):
    def error():
        with pytest.raises(fl.ServiceError) as caught:
            list(D.range(3).distribute(cluster.address, timeout=2))
        return str(caught.value)

    assert f"the dispatcher at {cluster.address}: nothing listens there" in error()
    cluster.start_dispatcher()
    assert f"none has joined. Run `feedline worker --dispatcher {cluster.address}`" in error()
    port = free_port()
    cluster.start_worker("--advertise-host", "127.0.0.2", "--port-range", port)
    assert f"cannot reach 127.0.0.2:{port} (nothing listens there)" in error()
    with pytest.raises(fl.ServiceError, match="not a Feedline dispatcher"):
        list(D.range(3).distribute(f"127.0.0.1:{port}"))


TRAINER = """
import sys, time, numpy as np, feedline as fl
dataset = fl.Dataset.range(10**9).map(lambda i: time.sleep(600 * (i > 4)) or np.ones(10**6))
iterator = iter(dataset.distribute(sys.argv[1] or None, data_transfer_protocol=sys.argv[2]))
next(iterator)
print("reading", flush=True)
if input():
    for _ in iterator:
        pass
"""


@contextlib.contextmanager
def trainer(address, carrier="auto"):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, address, carrier], text=True, **pipes
    ) as process:
        try:
            assert process.stdout.readline() == "reading\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("how", ["a pass unfinished", "Ctrl-C", "servers gone", "servers frozen"])
def test_a_trainer_exits_promptly(cluster, how):
    (worker,) = cluster.start()
    with trainer(cluster.address, "tcp") as process:
        for server in (worker, cluster.dispatcher) if "servers" in how else ():
            signal_tree(server.pid, signal.SIGKILL if "gone" in how else signal.SIGSTOP)
        print("go on" * (how == "Ctrl-C"), file=process.stdin, flush=True)
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=6 if "frozen" in how else 20)[1]
    assert (
        errors.endswith("KeyboardInterrupt\n")
        if how == "Ctrl-C"
        else (errors, process.returncode) == ("", 0)
    )


def test_after_kill_9_of_a_trainer_nothing_of_its_private_cluster_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with trainer("") as process:
        family = tree(process.pid)
        assert len(family) >= 4
        mapped = [
            m.path for each in family for m in each.memory_maps() if "feedline" in Path(m.path).name
        ]
        assert mapped and all(path.startswith("/memfd:") for path in mapped)
    wait_until(lambda: all(is_gone(each.pid) for each in family))
    assert not list(tmp_path.iterdir())


def test_servers_stop_cleanly_in_any_order(cluster):
    workers = cluster.start(workers=2)
    assert list(D.range(3).map(Tally(cluster.folder)).distribute(cluster.address)) == [0, 1, 2]
    family = [each for worker in workers for each in tree(worker.pid)]
    for server, number in (
        (workers[0], signal.SIGINT),
        (cluster.dispatcher, signal.SIGTERM),
        (workers[1], signal.SIGTERM),
    ):
        server.send_signal(number)
        assert server.wait(60) == 0 and "Traceback" not in server.log.read_text()
    assert all(is_gone(each.pid) for each in family)


def test_a_stalled_consumer_neither_starves_the_others_nor_grows_memory(cluster):
    cluster.start_dispatcher(wait=False)
    worker = cluster.start_worker("--cache-bytes", 20 << 20)
    dataset = stream(D.range(10**9)).map(lambda _: os.urandom(8) * 2**16)
    options = {"job_name": "a", "lanes": 2, "max_buffer_bytes": 8 << 20}
    with (
        dataset.distribute(cluster.address, trainer_id="stalled", **options) as stalled,
        dataset.distribute(cluster.address, trainer_id="busy", **options) as busy,
    ):
        waiting, iterator = iter(stalled), iter(busy.map(len))
        next(waiting)
        outcomes(iterator, 200)
        processes = [psutil.Process(), *tree(worker.pid), *tree(cluster.dispatcher.pid)]
        before = [each.memory_info().rss for each in processes]
        assert outcomes(iterator, 1000) == [2**19] * 1000
        assert max(each.memory_info().rss - rss for each, rss in zip(processes, before)) < 100 << 20


def test_a_short_chaos_run(tmp_path):
    report = chaos.run(tmp_path, faults=16, seed=1)
    assert sum(report.faults.values()) == 16 and min(report.epochs.values()) > 0
