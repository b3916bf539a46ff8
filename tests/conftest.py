import os
import signal
import uuid

import hypothesis
import pytest
from harness import Cluster

import feedline as fl
from feedline.pipeline import pacing, tape
from feedline.transport import credentials

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the children that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_key(tmp_path_factory):
    """Tests touch neither the user's key nor the user's cluster."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["FEEDLINE_CREDENTIALS"] = str(folder / "cluster.pem")
    os.environ["XDG_STATE_HOME"] = str(folder)
    for name in ("FEEDLINE_ADDRESS", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    return credentials.load_or_create()


@pytest.fixture(scope="session")
def address(own_key):
    """Of a cluster with three executors, which tests share and must not harm."""
    with fl.LocalCluster(workers=3) as cluster:
        yield cluster.address


@pytest.fixture(scope="session")
def small_address(own_key):
    """The same with one executor."""
    with fl.LocalCluster(workers=1) as cluster:
        yield cluster.address


@pytest.fixture
def cluster(tmp_path):
    """The test's own cluster, with nothing started yet."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def job():
    return f"job-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def dense_marks(monkeypatch):
    """Saves at every chance in this process, so that small data tests what large data uses."""
    monkeypatch.setattr(pacing, "MARK_SECONDS", 0)
    monkeypatch.setattr(tape, "NEAR_MARKS", 1)
