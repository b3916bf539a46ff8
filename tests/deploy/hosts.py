"""Hosts made of namespaces, on a network that leads nowhere else. They stand in for containers."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import signal_tree, wait_until

ROOT = Path(__file__).parents[2]

GET = """
import sys, urllib.request
print(urllib.request.urlopen(sys.argv[1]).read().decode())
"""


class Network:
    def __init__(self, folder, names):
        self.folder = folder
        self.addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
        self.stack = contextlib.ExitStack()
        rootless = ["--map-root-user"] if os.geteuid() else []
        self.switch = self.hold(["unshare", *rootless, "--net"], "ip link add hub up type bridge")
        if self.switch is None:
            self.stack.close()
            pytest.skip("needs iproute2 and the right to make namespaces")

    def hold(self, unshare, script):
        """Runs the script in new namespaces. Returns the pid that holds them, or None."""
        command = [*unshare, "sh", "-ec", f"{script}\necho $$\nexec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with contextlib.suppress(FileNotFoundError):
            holder = self.stack.enter_context(subprocess.Popen(command, **pipes))
            return holder.stdout.readline().decode().strip() or None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stack.close()


def entering(pid, *kinds):
    rootless = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return ["nsenter", "--target", pid, *rootless, *kinds]


class Host:
    """`mounts` are (folder, path under /var/lib, read-only). It inherits no variables."""

    def __init__(self, network, name, mounts=(), environment=None):
        self.network, self.name, self.address = network, name, network.addresses[name]
        self.folder = network.folder / "hosts" / name
        self.folder.mkdir(parents=True)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {"PATH": path, "HOME": str(self.folder), **(environment or {})}
        # As on Debian, a host's own name means loopback to itself.
        known = {"localhost": "127.0.0.1", **network.addresses, name: "127.0.1.1"}
        (self.folder / "hosts").write_text("".join(f"{ip} {n}\n" for n, ip in known.items()))
        port, switch = f"port{self.address.rpartition('.')[2]}", network.switch
        steps = [
            ["hostname", name],
            ["ip", "link", "add", "eth0", "type", "veth", "peer", port, "netns", switch],
            ["nsenter", "-t", switch, "-n", "ip", "link", "set", port, "master", "hub", "up"],
            ["ip", "address", "add", f"{self.address}/24", "dev", "eth0"],
            *(["ip", "link", "set", device, "up"] for device in ("lo", "eth0")),
            ["mount", "--bind", str(self.folder / "hosts"), "/etc/hosts"],
            ["mount", "--types", "tmpfs", "none", "/var/lib"],
        ]
        for folder, target, read_only in mounts:
            assert target.startswith("/var/lib/")
            folder.mkdir(exist_ok=True)
            steps.append(["mkdir", "--parents", target])
            steps.append(["mount", "--bind", *["--read-only"] * read_only, str(folder), target])
        unshare = [*entering(switch, "--net"), "unshare", "--net", "--mount", "--uts"]
        self._pid = network.hold(unshare, "\n".join(map(shlex.join, steps)))
        assert self._pid

    def _inside(self, command, folder=ROOT):
        enter = entering(self._pid, "--net", "--mount", "--uts")
        return [*enter, "setpriv", "--pdeathsig=KILL", "env", "-C", folder, *map(str, command)]

    def run(self, *command, folder=ROOT, check=True, **options):
        """Runs a command to its end."""
        result = subprocess.run(
            self._inside(command, folder),
            env=self.environment,
            capture_output=True,
            text=True,
            **options,
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start(self, *command):
        """Starts a command, which ends with the network at the latest."""
        log = self.folder / f"{Path(command[0]).name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                self._inside(command), env=self.environment, stdout=file, stderr=file
            )
        process.log = log
        self.network.stack.callback(_end, process)
        return process

    def wait_for(self, process, *probe):
        """Waits until the probe succeeds here."""
        wait_for(process, lambda: self.run(*probe, check=False).returncode == 0)

    def status(self, address):
        return json.loads(self.run("feedline", "status", address, "--json", "--timeout", 60).stdout)


def _end(process):
    if process.poll() is None:
        signal_tree(process.pid, signal.SIGKILL)
    process.wait()


def wait_for(process, condition):
    """Fails with the process's log if it ends first."""
    result = wait_until(lambda: process.poll() is not None or condition(), 120)
    assert process.poll() is None, process.log.read_text()
    return result


def assert_ranks_shared_an_epoch(outputs):
    """`outputs` is what the ranks of examples/shared_job.py have printed."""
    shares = re.findall(r"rank \d, epoch 0: (\d+) clips whose numbers add up to (\d+)", outputs)
    assert [int(count) for count, _ in shares] == [256, 256], outputs
    assert sum(int(total) for _, total in shares) == sum(range(512))


def assert_trainers_share_a_job(trainers, status):
    """Returns what `status` gave while they did."""
    for trainer in trainers:
        wait_for(trainer, lambda log=trainer.log: "a second" in log.read_text())
    assert_ranks_shared_an_epoch("".join(trainer.log.read_text() for trainer in trainers))
    [job] = (found := status())["jobs"]
    assert sorted(consumer["index"] for consumer in job["consumers"]) == [0, 1]
    return found
