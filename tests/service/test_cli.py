import json

import pytest
from harness import feedline, free_port, outcomes, wait_until
from PIL import Image

from feedline import Dataset as D
from feedline import cores


def test_keygen_makes_a_private_key_and_never_replaces_one(tmp_path):
    path = tmp_path / "new" / "key.pem"
    assert feedline("keygen", path).returncode == 0
    made, again = path.read_bytes(), feedline("keygen", path)
    assert path.stat().st_mode & 0o777 == 0o600 and list(path.parent.iterdir()) == [path]
    assert again.returncode == 1 and "exists already" in again.stderr and path.read_bytes() == made


def test_status_lists_workers_and_jobs_and_names_stay_text(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    cluster.spawn("dispatcher", "--port", 0, "--address-file", tmp_path / "address")
    wait_until((tmp_path / "address").exists)
    cluster.address = (tmp_path / "address").read_text().strip()
    cluster.start_worker("--tag", "ssd", wait=False)
    status = json.loads(feedline("status", cluster.address, "--json", "--wait-workers", 1).stdout)
    assert [worker["tags"] for worker in status["workers"]] == [["ssd"]] and status["jobs"] == []
    with D.range(9).distribute(cluster.address, job_name="[red]\x1b[2J") as loader:
        outcomes(loader, 1)
        table = feedline("status", cluster.address, "--timeout", 60).stdout
    assert r"[red]\x1b[2J" in table and "ssd" in table and "queue" in table


def test_bad_input_gets_one_line_and_a_non_zero_exit(cluster, tmp_path):
    cluster.start_dispatcher()
    for arguments, message in [
        (["status", f"127.0.0.1:{free_port()}"], "nothing listens there"),
        (["dispatcher", "--port", cluster.port], "is in use"),
        (["dispatcher", "--port", 0, "--work-dir", tmp_path / "journal"], "Another dispatcher"),
        (
            [
                "worker",
                "--dispatcher",
                cluster.address,
                "--processes",
                1,
                "--port-range",
                cluster.port,
            ],
            "is in use",
        ),
        (["demo", tmp_path], "no .jpg"),
    ]:
        result = feedline(*arguments)
        assert result.returncode == 1 and message in result.stderr
        assert result.stderr.count("\n") == 1
    assert "HOST:PORT" in feedline("worker", "--dispatcher", "nowhere").stderr


@pytest.mark.parametrize("own", [False, True])
def test_the_demo_checks_its_result(tmp_path, own):
    Image.new("L", (90, 60), 7).save(tmp_path / "grey [1].JPEG")
    result = feedline("demo", *[tmp_path] * own, "--images", 100)
    assert (result.returncode, result.stderr) == (0, "")
    assert "All 4 batches are identical" in result.stdout


def test_cores_respect_the_quota_of_any_enclosing_cgroup(tmp_path):
    files = {
        "cgroup": "0::/pod/box\n3:cpu,cpuacct:/old\n2:memory:/",
        "pod/cpu.max": "250000 100000",
        "pod/box/cpu.max": "max 100000",
        "cpu,cpuacct/old/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/old/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores._quotas(tmp_path / "cgroup", tmp_path) == [3]
