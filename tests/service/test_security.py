"""Only holders of the key get in, and nonsense from anyone harms no job."""

import contextlib
import io
import os
import pickle
import socket
import zipfile

import grpc
import numpy as np
import psutil
import pytest
import xxhash
from harness import feedline, outcomes, tree

import feedline as fl
from feedline import Dataset as D
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos import executor_pb2 as executor
from feedline.transport import bundle, carriers, credentials

CALLS = [
    "Dispatcher/Status",
    "Dispatcher/Fetch",
    "Dispatcher/Attend",
    "Executor/Read",
    "Executor/Leftovers",
]


def channel_to(address, trusted, own):
    secrets = grpc.ssl_channel_credentials(
        trusted.certificate, own and own.private, own and own.certificate
    )
    return grpc.secure_channel(
        address, secrets, [("grpc.ssl_target_name_override", credentials.SERVER_NAME)]
    )


def call(channel, method, *messages):
    """The replies, and how the call ended."""
    requests = [m if isinstance(m, bytes) else m.SerializeToString() for m in messages]
    replies, stream = (
        [],
        channel.stream_stream(f"/feedline.v1.{method}")(iter(requests), timeout=30),
    )
    with contextlib.suppress(grpc.RpcError):
        replies.extend(stream)
    return replies, stream.code()


def listening(*processes):
    """Every socket that these processes, and their children, accept connections on."""
    found = []
    for process in (each for parent in processes for each in tree(parent.pid)):
        for connection in process.net_connections("all"):
            if connection.status == psutil.CONN_LISTEN:
                assert connection.laddr.ip.removeprefix("::ffff:") == "127.0.0.1"
                found.append((socket.AF_INET, ("127.0.0.1", connection.laddr.port)))
            elif connection.family == socket.AF_UNIX and connection.laddr:
                found.append((socket.AF_UNIX, connection.laddr.replace("@", "\0")))
    return found


def answer_to(family, address, message):
    with socket.socket(family) as connection, contextlib.suppress(ConnectionResetError):
        connection.settimeout(30)
        connection.connect(address)
        with contextlib.suppress(OSError):  # It may hang up on the first bytes.
            connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)
        return socket.recv_fds(connection, 4096, 4)[:2]
    return b"", []


def test_without_the_key_nothing_runs_and_nothing_is_read_on_any_socket(cluster, own_key, tmp_path):
    (worker,) = cluster.start()
    credentials.create(tmp_path / "other.pem")
    other = credentials.load(tmp_path / "other.pem")
    dataset = D.range(10**9).map(lambda i: bytes(100_000) and i)
    loaders = [
        dataset.distribute(cluster.address, data_transfer_protocol=p) for p in ("shm", "tcp")
    ]
    iterators = list(map(iter, loaders))
    assert [next(iterator) for iterator in iterators] == [0, 0]
    sockets = listening(cluster.dispatcher, worker)
    assert len(sockets) == 4  # The dispatcher, and the executor's three carriers.
    for family, address in sockets:
        for message in (b"", bytes(32), os.urandom(50_000), b"GET / HTTP/1.1\r\n\r\n"):
            reply, descriptors = answer_to(family, address, message)
            assert not descriptors and reply[:1] in (b"", b"\x15")  # At most a TLS alert.
    for address in (cluster.address, cluster.executors()[0]["address"]):
        with channel_to(address, own_key, own_key) as member:
            assert call(member, "Dispatcher/Status", b"")[1] != grpc.StatusCode.UNAVAILABLE
        for channel in (
            grpc.insecure_channel(address),
            channel_to(address, own_key, None),
            channel_to(address, own_key, other),
        ):
            with channel:
                assert [call(channel, name, b"") for name in CALLS] == [
                    ([], grpc.StatusCode.UNAVAILABLE)
                ] * 5
    assert [outcomes(iterator, 5000) for iterator in iterators] == [list(range(1, 5001))] * 2
    assert "Traceback" not in worker.log.read_text() + cluster.dispatcher.log.read_text()


def test_a_wrong_or_missing_key_is_named_at_once(address, tmp_path, monkeypatch):
    path = tmp_path / "other.pem"
    monkeypatch.setenv("FEEDLINE_CREDENTIALS", str(path))
    with pytest.raises(fl.ServiceError, match=f"no cluster key at {path}"):
        list(D.range(3).distribute(address))
    assert not path.exists()
    credentials.create(path)
    message = f"has another key than {path} (fingerprint {credentials.load().fingerprint})"
    with pytest.raises(fl.ServiceError) as caught:
        list(D.range(3).distribute(address))
    worker = feedline("worker", "--dispatcher", address, "--processes", 1)
    assert message in str(caught.value) and message in worker.stderr and worker.returncode == 1


def test_a_key_reads_the_same_after_a_trip_through_an_editor(own_key, tmp_path):
    path = tmp_path / "key.pem"
    path.write_bytes(
        b"\xef\xbb\xbf# ours\r\n" + (own_key.certificate + own_key.private).replace(b"\n", b"\r\n")
    )
    path.chmod(0o644)
    with pytest.raises(fl.ServiceError, match="chmod 600"):
        credentials.load(path)
    path.chmod(0o600)
    assert credentials.load(path).fingerprint == own_key.fingerprint
    path.write_bytes(own_key.private)
    with pytest.raises(fl.ServiceError, match="not a whole cluster key"):
        credentials.load(path)


def register(channel, name, **fields):
    data = executor.Bundle(python=bundle.PYTHON, **fields).SerializeToString()
    info = pb.DatasetInfo(id=name, digest=xxhash.xxh3_128_hexdigest(data))
    assert (
        call(channel, "Dispatcher/Register", pb.DatasetPart(info=info, data=data))[1]
        == grpc.StatusCode.OK
    )
    opening = executor.Open(
        job=name, dataset=name, digest=info.digest, lanes=1, block_length=1, sharded=True
    )
    return [executor.Request(open=opening), executor.Request()]


def test_malformed_requests_are_refused_and_other_jobs_go_on(cluster, own_key, tmp_path):
    cluster.start_dispatcher(wait=False)
    (tmp_path / "temp").mkdir()
    cluster.start_worker(env={"TMPDIR": str(tmp_path / "temp")})
    (running,) = cluster.executors()
    bystander = iter(D.range(10**6).distribute(cluster.address))
    assert next(bystander) == 0
    escaping = io.BytesIO()
    with zipfile.ZipFile(escaping, "w") as archive:
        archive.writestr("../escaped.py", "")

    def error_of(*requests):
        last = call(channel, "Executor/Read", *requests)[0][-1]
        return executor.Replies.FromString(last).replies[-1].error

    with (
        channel_to(cluster.address, own_key, own_key) as dispatcher,
        channel_to(running["address"], own_key, own_key) as channel,
    ):
        for name in ("Register", "Describe", "Fetch", "Join", "Report", "Claim"):
            for garbage in (b"\xff" * 9, b""):
                assert call(dispatcher, f"Dispatcher/{name}", garbage)[1] != grpc.StatusCode.OK
        assert (
            call(dispatcher, "Dispatcher/Describe", bytes(33 << 20))[1]
            == grpc.StatusCode.RESOURCE_EXHAUSTED
        )
        assert call(channel, "Executor/Read", b"\xff" * 9)[1] != grpc.StatusCode.OK
        assert "cannot load" in error_of(*register(dispatcher, "torn", pickle=b"not a pickle"))
        assert "outside its folder" in error_of(
            *register(dispatcher, "escaping", modules=escaping.getvalue())
        )
        opening = register(dispatcher, "fine", pickle=pickle.dumps(D.range(10**12)._op))
        for read, message in (
            ({"positions": {"count": 10**12}}, "at most"),
            ({"positions": {"listed": bytes(16)}}, "ascending"),
            ({"lane": 99}, "no lane 99"),
        ):
            assert message in error_of(*opening, executor.Request(reads=[read]))
    assert not list(tmp_path.rglob("escaped.py"))
    assert outcomes(bystander, 50_000) == list(range(1, 50_001))
    assert cluster.executors() == [running]


@pytest.mark.parametrize("element", [lambda i: f"private text {i:200}", lambda i: {"id": [i] * 20}])
def test_no_pickle_crosses_the_plain_socket(small_address, monkeypatch, element):
    """Nothing authenticates those bytes, so whoever could change a pickle there could run code."""
    received, receive = [], carriers._Wire.receive

    async def noting(wire, buffers):
        await receive(wire, buffers)
        received.extend(bytes(buffer) for buffer in buffers)

    monkeypatch.setattr(carriers._Wire, "receive", noting)
    dataset = D.range(20_000).map(element).concatenate(D.range(1).map(lambda _: np.zeros(10**5)))
    with dataset.distribute(small_address, data_transfer_protocol="tcp") as loader:
        assert len(list(loader)) == 20_001
    assert set(received) == {bytes(8 * 10**5)}
