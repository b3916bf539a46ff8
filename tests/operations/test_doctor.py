"""The doctor's faults. The dispatcher is real, and the test reports to it as a worker would."""

import asyncio
import platform
import socket

import numpy as np
import pytest
from harness import Cluster, feedline, free_port

from feedline import doctor
from feedline.protos.dispatcher_pb2 import WorkerReport
from feedline.transport import addresses, channels, credentials
from feedline.worker import packages


@pytest.fixture(scope="module")
def dispatcher(own_key, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("doctor")) as cluster:
        cluster.start_dispatcher()
        yield cluster


@pytest.fixture
def examine(dispatcher, own_key, capsys):
    """Gives the verdict and the lines, with a worker for each of `changes` to a sound one."""
    sound = {
        "host": addresses.this_host(),
        "python": platform.python_version(),
        "packages": packages.installed(),
        "executors": [{"address": dispatcher.address}],  # It shakes hands as an executor does.
    }

    async def run(changes, address, timeout):
        async with channels.connect(dispatcher.address, own_key) as channel:
            calls = [channels.dispatcher_stub(channel).Attend() for _ in changes]
            for number, (call, change) in enumerate(zip(calls, changes)):
                await call.write(WorkerReport(id=f"w{number}", **sound | change))
                await call.read()
            healthy = await doctor.run(address, timeout)
            for call in calls:
                await call.done_writing()
                await call.code()
        return healthy, capsys.readouterr().out.splitlines()

    return lambda *changes, address=dispatcher.address, timeout=60: asyncio.run(
        run(changes, address, timeout)
    )


def faults(lines):
    return [line.split(None, 2)[1:] for line in lines if line.startswith("FAULT")]


def test_no_worker_is_a_fault_and_a_non_zero_exit(dispatcher):
    result = feedline("doctor", dispatcher.address, "--timeout", 60)
    ((check, text),) = faults(result.stdout.splitlines())
    assert (result.returncode, check) == (1, "workers") and "feedline worker --dispatcher" in text


def test_a_key_that_is_missing_open_or_another(examine, tmp_path, monkeypatch):
    def fault():
        healthy, lines = examine()
        assert not healthy and len(faults(lines)) == 1
        return " ".join(faults(lines)[0])

    monkeypatch.setenv("FEEDLINE_CREDENTIALS", str(path := tmp_path / "other.pem"))
    assert fault().startswith("key There is no cluster key")
    credentials.create(path)
    path.chmod(0o644)
    assert f"chmod 600 {path}" in fault()
    path.chmod(0o440)
    assert f"has another key than {path}" in fault()


def test_a_dispatcher_that_is_not_there(examine):
    healthy, lines = examine(address=f"127.0.0.1:{free_port()}")
    assert not healthy and "nothing listens there" in faults(lines)[0][1]


def test_executors_out_of_reach(examine, dispatcher):
    closed = {"address": f"127.0.0.1:{free_port()}"}
    healthy, lines = examine(
        {"executors": [{"address": dispatcher.address}, closed]},
        {"executors": [closed], "host": "far\x1b[2J/1"},
    )
    (_, near), (_, far) = faults(lines)
    assert not healthy and "1 of 2 on worker w0" in near and "--port-range" in near
    assert f"At {closed['address']}, nothing listens there" in near
    assert r"w1 (far\x1b[2J)" in far and "--host 0.0.0.0" in far
    assert any("1 of 3 can be reached" in line for line in lines)


def test_silent_executors_are_not_waited_for_without_end(own_key, monkeypatch):
    monkeypatch.setattr(doctor, "_AT_ONCE", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = addresses.join(*silent.getsockname())
        assert asyncio.run(doctor._probe(address, own_key, 0.05)) == "it does not answer"
        workers = [{"executors": [{"address": address}] * 100_000}]
        asyncio.run(doctor._probe_all(workers, own_key, 0.1))
    (untried,) = doctor._reach(workers, {})
    assert untried.text == "100000 were not tried in time. Raise --timeout."


def test_versions_that_differ(examine):
    ours = packages.installed()
    old = {"python": "3.9.1", "packages": ours | {"numpy": "1.0"}}
    healthy, lines = examine({}, *[old] * 5)
    (_, python), (_, numpy) = faults(lines)
    assert not healthy and "but 3.9 on workers w1" in python and "and 2 more" in python
    assert "but 1.0 on" in numpy and f"pip install numpy=={np.__version__}" in numpy


def test_another_patch_build_or_a_missing_package_is_no_fault(examine):
    theirs = packages.installed() | {"numpy": f"{np.__version__}+cpu"}
    del theirs["pillow"]
    healthy, lines = examine({"python": f"{platform.python_version()}1", "packages": theirs})
    (note,) = [line for line in lines if not line.startswith("ok")]
    assert healthy and note.startswith("note") and "pillow is not on worker w0" in note


def test_many_faults_take_few_lines(examine):
    healthy, lines = examine(*[{"executors": [{"address": f"127.0.0.1:{free_port()}"}]}] * 30)
    assert not healthy and faults(lines)[10:] == [["executors", "and 20 more"]]
