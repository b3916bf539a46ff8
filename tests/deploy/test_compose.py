"""The Dockerfile and the Compose file, without a Docker engine."""

import json
import re
import shutil
import subprocess
import tomllib

import pytest
import yaml
from deploy.hosts import GET, ROOT, Host, Network, assert_trainers_share_a_job

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def test_compose_accepts_the_file_and_publishes_on_loopback_only():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(compose[0]) or subprocess.run([*compose, "version"]).returncode:
        pytest.skip("needs Docker Compose")
    config = subprocess.check_output([*compose, "config", "--format", "json"], cwd=ROOT)
    ports = {name: each.get("ports", []) for name, each in json.loads(config)["services"].items()}
    published = [(name, port["host_ip"]) for name in ports for port in ports[name]]
    assert published == [("dispatcher", "127.0.0.1")]


def test_the_image_gets_every_package_and_owns_its_volumes():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = set(" ".join(re.findall(r"^COPY (\w.*) \S+$", DOCKERFILE, re.MULTILINE)).split())
    assert copied >= set(project["tool"]["setuptools"]["package-dir"].values())
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    owned = re.search(r"install -d -o feedline .*", DOCKERFILE)[0].split()
    assert all(volume.split(":")[1] in owned for s in SERVICES.values() for volume in s["volumes"])
    assert int(re.findall(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)[-1]) != 0


def test_the_services_run_as_the_file_says(tmp_path):
    replicas = {name: name for name in SERVICES} | {"worker-2": "worker"}
    hosts, running = {}, {}

    def wait_until_healthy(name):
        kind, *probe = SERVICES[replicas[name]]["healthcheck"]["test"]
        assert kind == "CMD"
        hosts[name].wait_for(running[name], *probe)

    with Network(tmp_path, replicas) as network:
        for name, service in ((name, SERVICES[of]) for name, of in replicas.items()):
            for needed in service.get("depends_on", ()):
                wait_until_healthy(needed)
            volumes = [volume.split(":") for volume in service["volumes"]]
            mounts = [(tmp_path / v, target, mode == ["ro"]) for v, target, *mode in volumes]
            hosts[name] = Host(network, name, mounts, service["environment"])
            running[name] = hosts[name].start(*service["command"])
        wait_until_healthy("worker")
        wait_until_healthy("worker-2")

        def status():
            return hosts["trainer-0"].status(hosts["trainer-0"].environment["FEEDLINE_ADDRESS"])

        assert_trainers_share_a_job([running["trainer-0"], running["trainer-1"]], status)
        # Docker forwards a published port to the container's address, and not to its loopback.
        [published] = SERVICES["dispatcher"]["ports"]
        url = f"http://dispatcher:{published.split(':')[2]}/status.json"
        assert len(json.loads(hosts["worker"].run("python", "-c", GET, url).stdout)["workers"]) == 2

        for name in ("worker", "worker-2", "dispatcher"):
            running[name].terminate()
            assert running[name].wait() == 0
        probe = SERVICES["worker"]["healthcheck"]["test"][1:]
        assert hosts["worker"].run(*probe, check=False).returncode == 1
    assert (tmp_path / "journal" / "journal.sqlite").stat().st_size
