"""The `feedline` command. Each subcommand imports only what it needs, to start quickly."""

import argparse
import asyncio
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from feedline import flags
from feedline.cores import usable_cores
from feedline.pipeline.errors import ServiceError
from feedline.transport import credentials, lifeline
from feedline.transport.limits import MAX_PROCESSES

_log = logging.getLogger("feedline")
_LOOPBACK = "127.0.0.1"
_PORT = flags.number(0, 65535)
_STATUS_SECONDS = 1.5


def _dispatcher(args: argparse.Namespace) -> None:
    from feedline.dispatcher.server import serve

    asyncio.run(
        serve(args.host, args.port, args.work_dir, args.address_file, _http(args), args.idle_exit)
    )


def _worker(args: argparse.Namespace) -> None:
    from feedline.worker.server import serve
    from feedline.worker.settings import Settings

    processes = args.processes or usable_cores()
    if args.port_range[0] and args.port_range[1] - args.port_range[0] + 1 < processes:
        raise ServiceError(f"--port-range needs a port for each of the {processes} executors.")
    settings = Settings(
        dispatcher=args.dispatcher,
        processes=processes,
        host=args.host,
        advertise_host=args.advertise_host,
        ports=args.port_range,
        cache_bytes=args.cache_bytes,
        tags=args.tag,
        gpus=args.gpus,
    )
    asyncio.run(serve(settings, _http(args), args.idle_exit))


def _http(args: argparse.Namespace) -> tuple[str, int] | None:
    return None if args.http_port is None else (args.http_host, args.http_port)


def _status(args: argparse.Namespace) -> None:
    from feedline import status

    timeout = args.timeout or (600 if args.wait_workers else _STATUS_SECONDS)
    began, seen = time.monotonic(), set[int]()

    def check(joined: int) -> None:
        if time.monotonic() > began + timeout:
            raise ServiceError(
                f"Only {joined} of {args.wait_workers} workers joined in {timeout:g} s."
            )
        if joined not in seen and time.monotonic() > began + 2:
            seen.add(joined)
            _log.warning("Waiting for workers: %d of %d have joined", joined, args.wait_workers)

    found = status.wait_for_workers(args.address, args.wait_workers, timeout, check)
    later = status.follow(args.address, args.timeout or _STATUS_SECONDS)
    if not args.json:
        from feedline import status_table

        if args.watch:
            status_table.watch(later)
        else:
            status_table.show(found)
    elif args.watch:
        for each in later:
            if isinstance(each, ServiceError):
                _log.warning("%s", each)
            else:
                print(json.dumps(each), flush=True)
    else:
        print(json.dumps(found, indent=2))


def _doctor(args: argparse.Namespace) -> None:
    from feedline import doctor

    if not asyncio.run(doctor.run(args.address, args.timeout)):
        sys.exit(1)


def _keygen(args: argparse.Namespace) -> None:
    path = args.path or credentials.default_path()
    if not credentials.create(path):
        raise ServiceError(f"{path} exists already. To replace a cluster's key, remove it first.")
    print(f"Made the key {credentials.load(path)}.")
    print("Copy it to every machine of the cluster; FEEDLINE_CREDENTIALS can name its place.")


def _demo(args: argparse.Namespace) -> None:
    from feedline.demo import run

    run(args.folder, args.images)


def _server_settings(parser: flags.Parser, http: str, work: str) -> Callable[..., Any]:
    """Adds what a dispatcher and a worker have in common."""
    parser.epilog = (
        "Every flag may be an environment variable: --http-port is FEEDLINE_HTTP_PORT. A flag wins."
    )
    add = parser.setting
    add("--host", flags.host, _LOOPBACK, metavar="H", help=f"listen here (default: {_LOOPBACK})")
    add("--http-port", _PORT, metavar="N", help=f"serve {http} (default: off)")
    add("--http-host", flags.host, _LOOPBACK, metavar="H", help=f"for HTTP (default: {_LOOPBACK})")
    add("--idle-exit", flags.seconds, metavar="SECONDS", help=f"exit after so long with no {work}")
    parser.switch("--quiet", "log only warnings and errors")
    # For a process that starts one for itself.
    parser.add_argument("--lifeline", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--no-environment", action="store_true", help=argparse.SUPPRESS)
    return add


def _parser() -> flags.Parser:
    parser = flags.Parser(prog="feedline", description="A data service for machine learning.")
    parser.set_defaults(quiet=False, lifeline=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None], summary: str) -> flags.Parser:
        sub = commands.add_parser(run.__name__[1:], help=summary, description=summary)
        sub.set_defaults(run=run, complete=sub.complete)
        return sub

    sub = command(_dispatcher, "run a cluster's dispatcher")
    add = _server_settings(sub, "the status page, /metrics and /healthz", "job")
    add("--port", _PORT, 5050, metavar="N", help="0 picks one (default: 5050)")
    add("--work-dir", Path, metavar="DIR", help="for the journal (default: your state folder)")
    add("--address-file", Path, metavar="F", help="write HOST:PORT here once it listens")

    sub = command(_worker, "run a worker: one executor for each core")
    add = _server_settings(sub, "/healthz and /readyz", "consumer")
    add("--dispatcher", flags.address, required=True, metavar="HOST:PORT", help="required")
    processes = flags.number(1, MAX_PROCESSES)
    add("--processes", processes, metavar="N", help="executors (default: the cores)")
    add("--advertise-host", flags.host, "", metavar="H", help="for trainers, if it is not --host")
    add("--port-range", flags.port_range, [0, 0], metavar="A-B", help="default: any")
    add("--tag", flags.words, [], action="append", metavar="T", help="repeatable")
    add("--cache-bytes", flags.number(0, 2**62), metavar="N", help="per executor (default: 256 MB)")
    sub.switch("--gpus", "let the pipeline's functions see this machine's GPUs")

    add = command(_status, "show whether jobs wait for data, and why").add_argument
    add("address", type=flags.address, metavar="HOST:PORT")
    add("--json", action="store_true", help="all of it, for programs")
    add("--watch", action="store_true", help="again each second; with --json, one line each")
    add("--wait-workers", type=flags.number(0, 10**6), default=0, metavar="N", help="wait for N")
    add("--timeout", type=flags.seconds, metavar="SECONDS", help="how long to wait")

    add = command(_doctor, "check that this machine can use a cluster").add_argument
    add("address", type=flags.address, metavar="HOST:PORT")
    add("--timeout", type=flags.seconds, default=10, metavar="SECONDS", help="for each check: 10")

    add = command(_keygen, "make a cluster's key").add_argument
    add("path", type=Path, nargs="?", metavar="PATH", help="default: where Feedline looks for it")

    add = command(_demo, "serve photographs from a local cluster to two trainers").add_argument
    add(
        "folder",
        type=Path,
        nargs="?",
        metavar="FOLDER",
        help="of JPEGs (default: sample photographs)",
    )
    add("--images", type=flags.number(1, 10**9), default=2048, metavar="N", help="default: 2048")
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    args = _parser().parse_args(arguments)
    vars(args).pop("complete")(args)
    return args


def main() -> None:
    args = parse(sys.argv[1:])
    if args.lifeline is not None:
        lifeline.hold(args.lifeline)
    logging.basicConfig(format="%(asctime)s feedline: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    _log.setLevel(logging.WARNING if args.quiet else logging.INFO)
    try:
        args.run(args)
    except BrokenPipeError:  # Whoever read the output, such as `head`, has had enough.
        os._exit(141)
    except (ServiceError, OSError) as error:
        sys.exit(f"feedline: {error}")
    except KeyboardInterrupt:
        os._exit(130)
