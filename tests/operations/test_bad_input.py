"""Each mistake gets one line that names the fix, and a non-zero exit."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from feedline.pipeline.errors import ServiceError
from feedline.transport import credentials


def refusal(*arguments, prefix=(), **variables):
    command = [*prefix, sys.executable, "-P", "-m", "feedline", *map(str, arguments)]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@pytest.fixture
def worker(cluster):
    return ["worker", "--dispatcher", cluster.address, "--processes", 1]


def test_an_http_port_in_use(worker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for command in (["dispatcher", "--port", 0], worker):
            error = refusal(*command, "--http-port", taken.getsockname()[1])
            assert "already in use. Choose another --http-port" in error


def test_an_address_file_that_cannot_be_written(tmp_path):
    error = refusal("dispatcher", "--port", 0, "--address-file", tmp_path / "no" / "file")
    assert "Choose another --address-file" in error


@pytest.fixture
def key(own_key, tmp_path):
    (tmp_path / "secret").mkdir()
    return shutil.copy(own_key.path, tmp_path / "secret" / "cluster.pem")


def test_a_key_that_everyone_can_read(key, worker):
    key.chmod(0o644)
    for command in (["dispatcher", "--port", 0], worker):
        assert f"chmod 600 {key}" in refusal(*command, FEEDLINE_CREDENTIALS=key)


def test_a_key_that_this_user_cannot_read(key, worker):
    # Root reads anything, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    for closed, command in ((key, ["dispatcher", "--port", 0]), (key.parent, worker)):
        closed.chmod(0)
        error = refusal(*command, prefix=prefix, FEEDLINE_CREDENTIALS=key)
        closed.chmod(0o700)
        assert "Permission denied. It must be a file that this user can read" in error


def test_a_key_as_kubernetes_mounts_it_is_accepted_and_a_damaged_one_is_not(key, own_key, tmp_path):
    key.chmod(0o440)
    (link := tmp_path / "link.pem").symlink_to(key)
    assert credentials.load(link).fingerprint == own_key.fingerprint
    key.chmod(0o600)
    key.write_text(key.read_text().replace("CERTIFICATE-----\nM", "CERTIFICATE-----\n"))
    with pytest.raises(ServiceError, match="not a whole cluster key"):
        credentials.load(key)


ALONE = [
    *("unshare", "--map-root-user", "--net", "sh", "-c"),
    'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"',
    "sh",
]
"""A machine with no network, whose own address is 192.0.2.1."""


@pytest.fixture(scope="module")
def alone():
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    return ALONE


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "is on another machine"),
        (["--advertise-host", "0.0.0.0"], "is on another machine"),
        (["--advertise-host", "192.0.2.1"], "listens only on 127.0.0.1"),
    ],
)
def test_a_worker_that_trainers_could_not_reach(alone, flags, cause):
    error = refusal("worker", "--dispatcher", "192.0.2.2:5050", *flags, prefix=alone)
    assert cause in error and "Pass --host 0.0.0.0" in error


def test_the_addresses_that_are_allowed(alone):
    script = """
import asyncio
from feedline.worker.advertising import advertised_host
for arguments in [
    ("127.0.0.1", "", "localhost:1"),
    ("127.0.0.1", "", "192.0.2.1:1"),  # One machine, by its outer address.
    ("0.0.0.0", "", "127.0.0.1:1"),
    ("0.0.0.0", "0.0.0.0", "192.0.2.1:1"),
    ("127.0.0.1", "127.0.0.1", "192.0.2.2:1"),  # Only for this machine's trainers, on purpose.
]:
    print(asyncio.run(advertised_host(*arguments)))
"""
    result = subprocess.run([*alone, sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == [*["127.0.0.1"] * 3, "192.0.2.1", "127.0.0.1"]
    assert result.stderr.count("Only trainers on this machine can reach") == 2
