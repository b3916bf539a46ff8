import os
from pathlib import Path

import pytest

from feedline import cli


@pytest.fixture
def parse(monkeypatch):
    def parse(line, **variables):
        named = {f"FEEDLINE_{name}": value for name, value in variables.items()}
        monkeypatch.setattr(os, "environ", named)
        return cli.parse(line.split())

    return parse


def test_every_flag_has_a_variable(parse):
    common = {"HOST": "::", "HTTP_PORT": "0", "HTTP_HOST": "h", "IDLE_EXIT": "1.5", "QUIET": "1"}
    flags = "--host :: --http-port 0 --http-host h --idle-exit 1.5 --quiet"
    for command, more, variables in [
        (
            "dispatcher",
            "--port 7 --work-dir w --address-file f",
            {"PORT": "7", "WORK_DIR": "w", "ADDRESS_FILE": "f"},
        ),
        (
            "worker",
            "--dispatcher d:1 --processes 3 --advertise-host a --port-range 5-9 --tag x --tag y "
            "--cache-bytes 0 --gpus",
            {"DISPATCHER": "d:1", "PROCESSES": "3", "ADVERTISE_HOST": "a", "PORT_RANGE": "5-9"}
            | {"TAG": "x, y,", "CACHE_BYTES": "0", "GPUS": "True"},
        ),
    ]:
        from_variables = parse(command, **common, **variables)
        assert from_variables == parse(f"{command} {flags} {more}")
        assert [name for name, value in vars(from_variables).items() if value is None] == [
            "lifeline"
        ]


def test_a_flag_wins_even_over_a_bad_variable(parse):
    args = parse(
        "worker --dispatcher d:1 --tag a,b --no-gpus", DISPATCHER="?", TAG="c", GPUS="1", HOST=""
    )
    assert (args.dispatcher, args.tag, args.gpus, args.host) == ("d:1", ["a,b"], False, "127.0.0.1")


def test_the_variables_that_kubernetes_injects_are_not_ports(parse):
    args = parse("dispatcher", PORT="tcp://10.0.0.1:5050", HTTP_PORT="tcp://10.0.0.2:80")
    assert (args.port, args.http_port) == (5050, None)


def test_a_private_cluster_can_ignore_the_variables(parse):
    assert parse("dispatcher", WORK_DIR="w").work_dir == Path("w")
    assert parse("dispatcher --no-environment", WORK_DIR="w").work_dir is None


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("dispatcher", {"PORT": "70000"}, "FEEDLINE_PORT: '70000' is not a number from 0 to"),
        ("dispatcher", {"QUIET": "maybe"}, "FEEDLINE_QUIET: 'maybe' is not one of"),
        ("dispatcher", {"IDLE_EXIT": "nan"}, "FEEDLINE_IDLE_EXIT: 'nan' is not a number of sec"),
        ("dispatcher --idle-exit 0", {}, "--idle-exit: '0' is not a number of seconds"),
        ("dispatcher --http-host a..b", {}, "is not a host's name"),
        ("worker", {}, "pass --dispatcher HOST:PORT, or set FEEDLINE_DISPATCHER"),
        ("worker", {"DISPATCHER": "no\nwhere"}, "FEEDLINE_DISPATCHER: An address is HOST:PORT"),
        ("worker --dispatcher d:1 --advertise-host node:80", {}, "without a port"),
        ("worker --dispatcher d:1 --advertise-host 10.0.0.1:80", {}, "without a port"),
    ],
)
def test_a_bad_value_gets_one_line_that_names_its_source(parse, capsys, line, variables, message):
    with pytest.raises(SystemExit) as caught:
        parse(line, **variables)
    (error,) = capsys.readouterr().err.splitlines()
    assert caught.value.code == 2 and message in error
