"""A dispatcher, two workers and a trainer, each in a network namespace of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import wait_until

HOSTS = {"dispatcher": 1, "near": 2, "far": 3, "trainer": 4}

TRAINER = """
import itertools, json, sys, time
import feedline as fl

dataset = fl.Dataset.range(10**6).shuffle().filter(lambda i: i % 3).batch(4).unbatch()
loader = dataset.distribute("192.0.2.1:5050", lanes=8, max_buffer_bytes=20_000)
pairs = zip(loader, dataset.distribute("inline", lanes=8))
for _ in sys.stdin:
    began = time.monotonic()
    same = all(found == expected for found, expected in itertools.islice(pairs, 2000))
    stats = loader.stats()
    print(json.dumps({**stats, "same": same, "seconds": time.monotonic() - began}), flush=True)
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def network():
    """Gives the namespace of each host, and of the switch between them."""
    names = {host: f"feedline-{os.getpid()}-{host}" for host in ("switch", *HOSTS)}
    with contextlib.ExitStack() as stack:
        for name in names.values():
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("needs iproute2 and the right to make network namespaces")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names["switch"], "link", "add", "hub", "up", "type", "bridge")
        for host, number in HOSTS.items():
            ip(
                "-n",
                names["switch"],
                "link",
                "add",
                host,
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                names[host],
            )
            ip("-n", names["switch"], "link", "set", host, "master", "hub", "up")
            ip("-n", names[host], "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", names[host], "link", "set", device, "up")
        yield names


def test_a_partition_that_heals(network, cluster, record_property):
    def inside(host):
        return ["ip", "netns", "exec", network[host]]

    cluster.address = "192.0.2.1:5050"
    cluster.spawn(
        "dispatcher", "--host", "0.0.0.0", "--work-dir", cluster.folder, prefix=inside("dispatcher")
    )
    for worker in [
        cluster.start_worker("--host", "0.0.0.0", prefix=inside(h), wait=False)
        for h in ("near", "far")
    ]:
        cluster.wait_for(worker)
    command = [*inside("trainer"), sys.executable, "-c", TRAINER]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as trainer:

        def read_on():
            print(file=trainer.stdin, flush=True)
            report = json.loads(trainer.stdout.readline())
            assert report["same"]
            return report

        try:
            assert read_on()["carriers"] == ["grpc"]
            ip("-n", network["switch"], "link", "set", "far", "nomaster")  # Packets just vanish.
            record_property("seconds_across_the_partition", read_on()["seconds"])
            wait_until(lambda: read_on()["executors"] == 1)
            ip("-n", network["switch"], "link", "set", "far", "master", "hub")
            wait_until(lambda: read_on()["executors"] == 2)
            ip("-n", network["switch"], "link", "delete", "dispatcher")
            read_on()
        finally:
            trainer.kill()
