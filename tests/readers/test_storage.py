"""Listing, S3 and HTTP on loopback, retries, files that change, and credentials."""

import contextlib
import http.server
import json
import logging
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
import traceback

import fsspec
import pytest
from harness import free_port, outcomes, wait_until
from readers.files import COMPRESS, FORMATS, WRITE, pieces_in, read, records_of, unordered, written

import feedline as fl
from feedline.pipeline.readers import raw

SECRET = "hunter2-secret"


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def options_for(port):
    return {
        "key": "dummy-key",
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "eu-west-1"},
    }


@pytest.fixture(scope="module")
def s3_port():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until(lambda: _listens(port))
            fsspec.filesystem("s3", **options_for(port)).mkdir("data")
            yield port
        finally:
            server.kill()
            server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def s3(s3_port):
    return fsspec.filesystem("s3", **options_for(s3_port))


class _Dropping(socketserver.BaseRequestHandler):
    """Forwards one request, and breaks off every third reply that has a body, halfway through."""

    def handle(self):
        server, request = self.server, b""
        while not request.endswith(b"\r\n\r\n") and (data := self.request.recv(65536)):
            request += data
        with socket.create_connection(("127.0.0.1", server.upstream)) as upstream:
            upstream.sendall(request)
            reply = b"".join(iter(lambda: upstream.recv(65536), b"")) if request else b""
        if request.startswith(b"GET"):
            server.gets += 1
            if server.gets % 3 == 2:
                server.dropped += 1
                reply = reply[: -len(reply.partition(b"\r\n\r\n")[2]) // 2]
        self.request.sendall(reply)


@pytest.fixture
def proxy(s3_port):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Dropping)
    server.upstream, server.gets, server.dropped = s3_port, 0, 0
    with serving(server):
        yield server


@pytest.mark.parametrize("form", FORMATS)
def test_s3_reads_exactly_through_dropped_connections(s3, proxy, small_pieces, form):
    small_pieces(piece=1500)
    records = records_of(form, 40)
    s3.pipe(f"data/{form}/a.gz", COMPRESS[".gz"](WRITE[form](records[:10])))
    s3.pipe(f"data/{form}/b", WRITE[form](records[10:]))
    options = options_for(proxy.server_address[1])
    assert list(read(form, f"s3://data/{form}/*", storage_options=options)) == records
    assert proxy.dropped


def test_s3_listing_of_over_a_thousand_keys(s3, proxy):
    names = [f"many/{i:04}.txt" for i in range(1005)]
    s3.pipe({f"data/{name}": name.encode() * (i % 251 == 0) for i, name in enumerate(names)})
    options = options_for(proxy.server_address[1])
    listed = fl.Dataset.list_files("s3://data/many/*.txt", storage_options=options)
    assert list(listed) == [f"s3://data/{name}" for name in names] and proxy.dropped
    assert list(read("text", "s3://data/many/*", storage_options=options)) == names[::251]


def test_workers_read_s3_and_show_no_credentials(s3, s3_port, small_pieces, cluster, capsys):
    small_pieces(piece=2000)
    records = records_of("jsonl", 100)
    s3.pipe("data/job/a.jsonl", WRITE["jsonl"](records))
    dataset = read("jsonl", "s3://data/job/*", storage_options=options_for(s3_port))
    assert pieces_in(dataset) > 2
    cluster.start()
    with dataset.distribute(cluster.address) as loader:
        seen = outcomes(loader, 50)
        shown = json.dumps([loader.state_dict(), cluster.status()])
        resumed = read(
            "jsonl",
            "s3://data/job/*",
            storage_options={**options_for(s3_port), "secret": "rotated"},
        )
        with resumed.distribute("inline") as rest:
            rest.load_state_dict(loader.state_dict())
            assert unordered([*seen, *rest]) == unordered(records)
        s3.pipe("data/job/a.jsonl", b"1\n")
        with pytest.raises(fl.ServiceError, match=r"s3://data/job/a\.jsonl has changed") as raised:
            for _ in range(3):  # Workers have read ahead.
                list(loader)
    dataset.explain()
    logs = "".join(log.read_text() for log in cluster.folder.glob("*.log"))
    everything = shown + logs + capsys.readouterr().out + repr(dataset._op) + str(raised.value)
    assert "from_jsonl" in everything and SECRET not in everything and "dummy-key" not in everything


def test_no_match_on_s3_is_an_error(s3, s3_port):
    s3.pipe("data/folder/a", b"x")
    for pattern, message in [
        ("data/none/*", "No file"),
        ("nowhere/a", "No file"),
        ("data/folder", "It is a folder"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            read("text", f"s3://{pattern}", storage_options=options_for(s3_port))


class _Web(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.data)))
        self.end_headers()

    def do_GET(self):
        data = self.server.data
        start, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(data) - 1}")))
        fate = self.server.fate(start)
        self.server.starts.append(start)
        self.send_response(503 if fate == "refuse" else 206)
        self.send_header("Content-Range", f"bytes {start}-{last}/{len(data)}")
        self.send_header("Content-Length", str(last + 1 - start))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data[start : start + 1 if fate == "drop" else last + 1])

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch, quick_retries):
    monkeypatch.setattr(raw, "_MOST_AHEAD", 1)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Web)
    server.lines = [f"{i:099}" for i in range(3000)]
    server.data, server.starts, server.fate = WRITE["text"](server.lines), [], lambda start: "serve"
    server.name = f"http://127.0.0.1:{server.server_port}/a.txt"
    server.url = server.name.replace("//", f"//me:{SECRET}@") + f"?signature={SECRET}"
    with serving(server):
        yield server


def test_a_failed_read_is_retried_from_its_offset(web, small_pieces):
    small_pieces(piece=1 << 30, block=4096)
    web.fate = lambda start: (
        ["drop", "refuse", "serve"][web.starts.count(start)] if start else "serve"
    )
    assert list(read("text", web.url)) == web.lines
    later = [start for start in web.starts if start]
    assert len(set(later)) > 2 and later == sorted([*set(later)] * 3)


def test_an_outage_is_a_service_error_that_shifts_no_position(web, small_pieces, caplog):
    small_pieces(piece=1 << 30, block=4096)
    web.fate = lambda start: "refuse" if start > 100_000 else "serve"
    iterator, seen = iter(read("text", web.url).ignore_errors()), []
    with caplog.at_level(logging.WARNING), pytest.raises(fl.ServiceError) as raised:
        seen.extend(iterator)
    shown = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert f"Could not read {web.name} in 4 tries" in shown and "503" in caplog.text
    assert SECRET not in shown and raised.value.__context__ is None
    web.fate = lambda start: "serve"
    assert seen and [*seen, *iterator] == web.lines


def test_a_server_that_is_down_is_not_taken_for_a_missing_file(quick_retries):
    with pytest.raises(fl.ServiceError, match=r"Could not list http://127.* in 4 tries") as raised:
        read("text", f"http://127.0.0.1:{free_port()}/a?token={SECRET}")
    assert SECRET not in str(raised.value)


def test_credentials_in_a_url_are_neither_pinned_nor_shown(web):
    listed = fl.Dataset.list_files(web.url)
    assert list(listed) == [web.url]
    for make in fl.Dataset.list_files, fl.Dataset.from_text, fl.Dataset.from_jsonl:
        dataset = make(web.url).map(lambda _: 1 / 0)
        make(web.url.replace(SECRET, "rotated")).map(int).load_state_dict(dataset.state_dict())
        with pytest.raises((ZeroDivisionError, ValueError)) as raised:
            next(iter(dataset))
        shown = "".join(traceback.format_exception(raised.value))
        assert web.name in shown and SECRET not in shown


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("change", [-1, 1, None])
def test_a_file_that_changed_since_it_was_listed_is_not_read(tmp_path, form, change):
    path = written(tmp_path / "a", WRITE[form](records_of(form, 9)))
    dataset = read(form, path).ignore_errors()
    os.truncate(path, path.stat().st_size + change) if change else path.unlink()
    with pytest.raises(fl.ServiceError, match="has changed" if change else "Every worker needs"):
        list(dataset)


def test_patterns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep").mkdir()
    paths = [str(written(tmp_path / name, b"x")) for name in ("a[1]", "b", "deep/c")]
    assert list(fl.Dataset.list_files(["**/c", "a[1]", tmp_path / "b", "b"])) == paths
    urls = [f"file://{tmp_path}/**/c", f"file://{paths[0]}"]
    assert list(fl.Dataset.list_files(urls)) == [f"file://{path}" for path in paths[::2]]
    assert list(read("text", urls)) == ["x", "x"]
    with pytest.raises(FileNotFoundError, match="It is a folder"):
        read("text", "deep")
    with pytest.raises(ValueError, match="Protocol not known: nosuch"):
        read("text", "nosuch://a")
    with pytest.raises(TypeError, match="must be a path or a URL"):
        read("text", None)
