"""Probes, and leaving when idle."""

import asyncio
import math
import threading
import time

from harness import free_port, is_gone, wait_until

from feedline import Dataset as D
from feedline.transport import idle


def test_a_worker_is_healthy_while_it_runs_and_ready_while_it_has_joined(cluster, get, tmp_path):
    port, key = free_port(), {"FEEDLINE_CREDENTIALS": str(tmp_path / "late.pem")}
    settings = {"FEEDLINE_DISPATCHER": cluster.address, "FEEDLINE_HTTP_PORT": str(port)}
    worker = cluster.spawn("worker", env={**key, **settings, "FEEDLINE_PROCESSES": "1"})
    wait_until(lambda: get(port, "/healthz").status == 200)
    assert get(port, "/readyz").status == 503
    dispatcher = cluster.spawn("dispatcher", "--port", cluster.port, "--quiet", env=key)
    wait_until(lambda: get(port, "/readyz").status == 200)
    dispatcher.terminate()
    wait_until(lambda: get(port, "/readyz").status == 503)
    assert get(port, "/healthz").status == 200
    worker.terminate()
    assert (worker.wait(), dispatcher.wait(), dispatcher.log.read_text()) == (0, 0, "")
    assert "GET" not in worker.log.read_text()


def test_both_stay_while_a_job_runs_and_leave_after_it(cluster):
    # The loader is there first, so that neither can find itself idle before the job.
    loader = D.range(10**9).distribute(cluster.address)
    elements = iter(loader)
    first = threading.Thread(target=next, args=[elements])
    first.start()
    dispatcher = cluster.spawn("dispatcher", "--port", cluster.port, "--idle-exit", 3)
    worker = cluster.start_worker("--idle-exit", 3)
    first.join()
    (executor,) = cluster.executors()
    # It starts later with the same patience, so it has outwaited the other two when it leaves.
    witness = cluster.spawn("dispatcher", "--port", 0, "--idle-exit", 3)
    assert witness.wait() == 0 and "3 s with no job" in witness.log.read_text()
    assert (dispatcher.poll(), worker.poll(), next(elements)) == (None, None, 1)
    loader.close()
    assert (dispatcher.wait(), worker.wait()) == (0, 0) and is_gone(executor["pid"])
    assert "3 s with no consumer" in worker.log.read_text()


def test_idle_time_counts_from_the_latest_work():
    answers, asked = iter([math.inf, math.inf]), []

    def busy_at():
        asked.append(time.monotonic())
        return next(answers, 0)

    asyncio.run(idle.until_idle(0.05, busy_at))
    assert len(asked) >= 2 and time.monotonic() >= asked[1] + 0.05
