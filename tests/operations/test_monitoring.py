"""What a live job looks like from outside: the table, the HTTP port and gRPC's health service."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import feedline, wait_until
from prometheus_client.parser import text_string_to_metric_families

from feedline.transport import credentials, http_server

PATHS = ["/", "/page.js", "/status.json", "/overview.json", "/metrics", "/healthz"]


def test_the_table_says_who_waits_in_which_function_and_what_would_help(live):
    def advised():  # On a crowded machine, the advice may be another for a moment.
        wide = {**os.environ, "COLUMNS": "300"}
        result = feedline("status", live.address, "--timeout", 60, env=wide)
        return "would end that" in result.stdout and result

    table = wait_until(advised)
    lines = table.stdout.splitlines()
    assert lines[0] == "The job is waiting for data."
    assert re.fullmatch(r"Executors: 1, wanted (\d[\d,]*)\. Workers: 1, wanted \1\.", lines[1])
    assert [line.split()[0] for line in lines if "<- slowest" in line] == ["map(decode)"]
    assert "\x1b" not in table.stdout
    assert table.stdout.count(r"</script>[red]\"} 1\n\x1b[2J") == 3  # The job twice, and the tag.


def watching(live, *flags, **options):
    command = [sys.executable, "-P", "-m", "feedline", "status", live.address, "--watch", *flags]
    return subprocess.Popen([*command, "--timeout", "60"], stderr=subprocess.PIPE, **options)


def test_watch_gives_lines_of_json_until_its_reader_leaves(live):
    with watching(live, "--json", stdout=subprocess.PIPE) as watch:
        counts = (json.loads(line)["jobs"][0]["elements"] for line in watch.stdout)
        first = next(counts)
        assert any(count > first for count in counts)
        watch.stdout.close()
        assert (watch.wait(), watch.stderr.read()) == (141, b"")


def test_watch_redraws_a_terminal_and_gives_the_cursor_back(live):
    ours, theirs = pty.openpty()
    with watching(live, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as watch:
        os.close(theirs)
        seen = b""
        while seen.count(b"The job is waiting") < 2:
            seen += os.read(ours, 1 << 16)
        watch.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(1 << 16):
                seen += more
    up, show_cursor = b"\x1b[1A", b"\x1b[?25h"
    assert watch.returncode == 130 and up in seen and show_cursor in seen


def test_metrics_parse_and_keep_the_jobs_name(live, get):
    def scrape():
        families = text_string_to_metric_families(get(live.http_port, "/metrics").text)
        return [sample for family in families for sample in family.samples]

    def value(name, **labels):
        (found,) = [s for s in scrape() if s.name == name and labels.items() <= s.labels.items()]
        return found.value

    assert {s.labels["job_name"] for s in scrape() if s.labels} == {live.job_name}
    wait_until(lambda: value("feedline_wanted_executors") > value("feedline_executors") == 1)
    wait_until(lambda: value("feedline_job_limit", limit="executors") == 1)
    assert value("feedline_job_limit", limit="trainer") == 0
    assert value("feedline_op_share", op="map(decode)") > 0.5
    first = value("feedline_job_elements_total")
    wait_until(lambda: value("feedline_job_elements_total") > first)


def test_the_port_is_read_only_and_shows_no_code_or_secret(live, get, own_key):
    for path in PATHS:
        reply = get(live.http_port, path)
        assert reply.status == 200 and reply.headers["X-Content-Type-Options"] == "nosniff"
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
        for secret in ("captured-secret", "sleep(", own_key.private.decode().split("\n")[1]):
            assert secret not in reply.text
    assert json.loads(get(live.http_port, "/status.json").text).keys() == live.status().keys()
    assert get(live.http_port, "/healthz?probe=1", "HEAD").status == 200
    assert get(live.http_port, "/status.json", "POST").status == 501
    for path in ("/journal.sqlite", "/../http.py", "/page/../../server.py"):
        assert get(live.http_port, path).status == 404


def test_the_port_is_on_loopback_and_answers_to_no_name_that_a_site_could_own(live, get):
    sockets = psutil.Process(live.dispatcher.pid).net_connections()
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [ip for ip, port in listening if port == live.http_port] == ["127.0.0.1"]
    for name in (
        "localhost",
        "LOCALHOST:9",
        "127.0.0.1:9",
        "[::1]:9",
        "head",
        "10.0.0.1",
        "a.b.svc",
    ):
        assert get(live.http_port, "/status.json", Host=name).status == 200
    for name in ("site.example", "127.0.0.1.site.example:9", "localhost.site.example", ""):
        assert {get(live.http_port, path, Host=name).status for path in PATHS} == {403}


def test_stalled_clients_hold_up_neither_probes_nor_the_dispatcher(live, get):
    with contextlib.ExitStack() as stack:
        stalled = []
        for _ in range(2 * http_server.MAX_CONNECTIONS):
            stalled.append(stack.enter_context(socket.socket()))
            stalled[-1].connect(("127.0.0.1", live.http_port))
            stalled[-1].sendall(b"GET /metrics HTTP/1.1\r\nHost: loc")
        assert get(live.http_port, "/healthz").status == 200 and live.status()["jobs"]
        held = psutil.Process(live.dispatcher.pid)

        def connections():
            return sum(each.laddr.port == live.http_port for each in held.net_connections())

        # Sooner than their time limit would end them.
        wait_until(lambda: connections() <= http_server.MAX_CONNECTIONS + 1, seconds=8)
    assert "Traceback" not in live.dispatcher.log.read_text()


def test_grpcs_health_service_answers_holders_of_the_key(live, own_key):
    def check(service, *own):
        secrets = grpc.ssl_channel_credentials(own_key.certificate, *own)
        options = [("grpc.ssl_target_name_override", credentials.SERVER_NAME)]
        with grpc.secure_channel(live.address, secrets, options) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            return health_pb2_grpc.HealthStub(channel).Check(request, timeout=60).status

    for service in ("", "feedline.v1.Dispatcher"):
        status = check(service, own_key.private, own_key.certificate)
        assert status == health_pb2.HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError) as caught:
        check("")
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_the_doctor_finds_nothing_wrong(live):
    result = feedline("doctor", live.address, "--timeout", 60)
    checks = ["key", "dispatcher", "executors", "python", "packages"]
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [["ok", c] for c in checks]
    assert (result.returncode, result.stderr) == (0, "")
