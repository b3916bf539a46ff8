"""The batch script, under a real Slurm with two nodes."""

import os
import re
import shutil

import psutil
import pytest
from deploy.hosts import ROOT, Host, Network, assert_ranks_shared_an_epoch, wait_for
from harness import wait_until

SCRIPT = ROOT / "deploy" / "slurm" / "feedline.sbatch"
RANK = f"python {ROOT}/examples/shared_job.py --rank $SLURM_PROCID --ranks $SLURM_NTASKS --epochs 1"

CONFIGURATION = """
ClusterName=test
SlurmctldHost=login(192.0.2.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node[1-2] NodeAddr=192.0.2.[2-3] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])) or os.geteuid() != 0,
    reason="needs Slurm, MUNGE and root",
)


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    environment = {"SLURM_CONF": str(folder / "slurm.conf"), "FEEDLINE_HTTP_PORT": "8080"}
    with Network(folder, ["login", "node1", "node2"]) as network:
        login, *nodes = [Host(network, name, (), environment) for name in network.addresses]
        login.run("mungekey", f"--keyfile={folder}/key")
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        munge = login.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_for(munge, (folder / "munge").exists)
        controller = login.start("slurmctld", "-D")
        for node in nodes:
            node.start("slurmd", "-D")
        idle = ["sinfo", "--noheader", "--format=%t %D"]
        wait_for(controller, lambda: login.run(*idle, check=False).stdout == "idle 2\n")
        yield login
        login.run("scancel", "--partition=all")  # A job's processes are not slurmd's children.
        wait_until(lambda: not login.run("squeue", "--noheader").stdout)


def sbatch(login, folder, *command, flags=()):
    flags = ["--nodes=2", "--cpus-per-task=2", "--output=log", "--parsable", *flags]
    return login.run("sbatch", *flags, SCRIPT, *command, folder=folder).stdout.strip()


def exit_code(login, job):
    def ended():
        shown = login.run("scontrol", "--oneliner", "show", "job", job).stdout
        return re.search(r"JobState=(?:COMPLETED|FAILED) .* ExitCode=(\d+):0", shown)

    return int(wait_until(ended, 120)[1])


def processes_of(folder):
    """Those that a job submitted from `folder` has started."""
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


def assert_left_cleanly(folder):
    wait_until(lambda: not processes_of(folder))
    assert [path.name for path in folder.iterdir()] == ["log"]


def test_ranks_read_from_a_worker_on_each_node_and_give_the_job_their_code(login, tmp_path):
    training = f"feedline status $FEEDLINE_ADDRESS --json; srun sh -c '{RANK}; exit 7'"
    code = exit_code(login, sbatch(login, tmp_path, "sh", "-c", training))
    log = (tmp_path / "log").read_text()
    assert code == 7, log
    assert_ranks_shared_an_epoch(log)
    hosts = re.findall(r'"address": "(\w+):', log)
    assert sorted(hosts) == ["node1", "node1", "node2", "node2"]
    assert log.count("Draining") == 2 and "Traceback" not in log, log
    assert_left_cleanly(tmp_path)


def test_a_job_with_several_tasks_on_a_node_outlasts_a_worker(login, tmp_path):
    pause = "until rm go 2>/dev/null; do echo waiting; sleep 0.1; done"
    training = f"{pause}; srun sh -c '{RANK}'"
    flags = ["--ntasks-per-node=2", "--cpus-per-task=1"]
    job, log = sbatch(login, tmp_path, "sh", "-c", training, flags=flags), tmp_path / "log"
    wait_until(lambda: log.exists() and "waiting" in log.read_text())
    wait_until(lambda: log.read_text().count("ready with 2 executors") == 2)
    next(each for each in processes_of(tmp_path) if "--advertise-host" in each.cmdline()).kill()
    (tmp_path / "go").touch()
    assert exit_code(login, job) == 0, log.read_text()
    assert log.read_text().count("128 clips") == 4 and log.read_text().count("Draining") == 1
    assert_left_cleanly(tmp_path)


def test_a_cancelled_job_lets_the_training_save_and_leaves_nothing(login, tmp_path):
    training = "trap 'sleep 0.5; echo saved; exit' TERM; echo training; while :; do sleep 0.1; done"
    job = sbatch(login, tmp_path, "sh", "-c", training)
    log = tmp_path / "log"
    wait_until(lambda: log.exists() and "training\n" in log.read_text())
    assert processes_of(tmp_path)
    login.run("scancel", job)
    assert_left_cleanly(tmp_path)
    assert "saved" in log.read_text()


def test_workers_that_cannot_start_fail_the_job_at_once(login, tmp_path):
    flags = ["--export=ALL,FEEDLINE_PROCESSES=many"]
    assert exit_code(login, sbatch(login, tmp_path, "touch", "trained", flags=flags)) == 1
    assert "The workers did not start. The reason is above." in (tmp_path / "log").read_text()
    assert_left_cleanly(tmp_path)
