import asyncio
import contextlib
import http.client
import threading
import time
import types

import pytest
from harness import Cluster, free_port, wait_until

from feedline import Dataset
from feedline.dispatcher.http import routes
from feedline.dispatcher.state import State
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos.usage_pb2 import Usage
from feedline.transport import http_server

MARKUP = (
    """<img src=x onerror="window.hit=1"></h2><script>window.hit=1</script>[red]\\"} 1\n\x1b[2J"""
)


@pytest.fixture(scope="session")
def get():
    """Requests a path of a port on loopback. The status is None if nothing listens there."""

    def request(port, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            text = reply.read().decode()
            return types.SimpleNamespace(status=reply.status, headers=reply.headers, text=text)
        except ConnectionRefusedError:
            return types.SimpleNamespace(status=None)
        finally:
            connection.close()

    return request


@pytest.fixture(scope="module")
def live(own_key, tmp_path_factory):
    """A cluster with an HTTP port, whose one trainer keeps waiting for `decode`."""
    with Cluster(tmp_path_factory.mktemp("live")) as cluster:
        cluster.http_port, cluster.job_name, cluster.tag = free_port(), MARKUP, f"{MARKUP}tag"
        cluster.dispatcher = cluster.spawn(
            "dispatcher", "--port", cluster.port, "--http-port", cluster.http_port
        )
        cluster.start_worker("--tag", cluster.tag)
        captured = "captured-secret"

        def decode(i):
            time.sleep(0.05)
            return i

        dataset = Dataset.range(10**9).map(lambda i: captured and i).map(decode).map(abs)
        stop = threading.Event()

        def train():
            with dataset.distribute(cluster.address, job_name=MARKUP) as loader:
                for _ in loader:
                    if stop.is_set():
                        return

        trainer = threading.Thread(target=train)
        trainer.start()
        try:
            wait_until(lambda: [job["limit"] for job in cluster.status()["jobs"]] == ["executors"])
            yield cluster
        finally:
            stop.set()
            trainer.join()


@pytest.fixture(scope="session")
def crowd():
    """A dispatcher's state with 1,000 workers, and 1,000 ranks of which rank 777 waits most."""
    state = State()
    for number in range(1000):
        executors = [{"id": f"{number}.{i}", "address": f"node-{number}:{i + 1}"} for i in range(8)]
        report = pb.WorkerReport(id=f"w{number}", host=f"node-{number}/0", executors=executors)
        state.attend(report, number)
    state.register(pb.DatasetInfo(id="data"), 0)
    spec = pb.JobSpec(name="big", dataset="data", mode="ranks", lanes=1, block_length=1, indexed=1)
    rows = [{"name": "range"}, *({"name": "map(<lambda>)", "inputs": [i]} for i in range(2))]
    work = {"outline": {"rows": rows}, "elements": [9, 9, 9], "seconds": [0, 1, 8]}
    for rank in range(1000):
        state.join(pb.JoinRequest(spec=spec, consumer=f"c{rank}", index=rank, count=1000), 0)
        share = 0.5 if rank == 777 else 0.1
        usage = {"work": work, "loads": [0, 1, 8], "wait_share": share, "starved_share": share}
        state.consumers[f"c{rank}"].usage = Usage(**usage)
    state.settle(0)
    state.assess()
    return state


@pytest.fixture
def serve():
    """Serves the dispatcher's routes for a function that gives a status, on a loop of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    with contextlib.ExitStack() as stack:

        def serve(status, port=0):
            def start():
                return stack.enter_context(http_server.serving("127.0.0.1", port, routes(status)))

            return int(http_server.on_loop(loop, start).rpartition(":")[2])

        serve.loop, serve.thread, serve.stop = loop, thread, stack.close
        yield serve
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
