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

from feedline.cores import usable_cores
from feedline.pipeline.errors import ServiceError
from feedline.transport import addresses, credentials, lifeline

_log = logging.getLogger("feedline")
_KEY_PATIENCE_SECONDS = 15
_STATUS_SECONDS = 1.5


def _dispatcher(args: argparse.Namespace) -> None:
    from feedline.dispatcher.server import serve

    asyncio.run(serve(args.host, args.port, args.work_dir, args.address_file))


def _worker(args: argparse.Namespace) -> None:
    from feedline.worker.settings import Settings
    from feedline.worker.supervisor import Supervisor

    processes = args.processes or usable_cores()
    if args.port_range[0] and args.port_range[1] - args.port_range[0] + 1 < processes:
        raise ServiceError(f"--port-range needs a port for each of the {processes} executors.")
    key = _awaited_key()
    settings = Settings(
        dispatcher=args.dispatcher,
        processes=processes,
        host=args.host,
        advertise_host=_advertised_host(args),
        ports=args.port_range,
        cache_bytes=args.cache_bytes,
        tags=args.tag,
        gpus=args.gpus,
    )
    asyncio.run(Supervisor(settings, key).run())


def _awaited_key() -> credentials.Key:
    """A dispatcher that is started at the same moment is about to make the key."""
    deadline, path = time.monotonic() + _KEY_PATIENCE_SECONDS, credentials.default_path()
    if not path.exists():
        _log.warning("Waiting %d s for a cluster key to appear at %s", _KEY_PATIENCE_SECONDS, path)
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return credentials.load()


def _advertised_host(args: argparse.Namespace) -> str:
    host: str = args.advertise_host or args.host
    while addresses.is_wildcard(host):
        try:
            host = addresses.route_to(args.dispatcher)
        except OSError as error:
            _log.warning("Waiting for a route to the dispatcher at %s: %s", args.dispatcher, error)
            time.sleep(2)
    if addresses.is_loopback(host) and not addresses.is_loopback(
        addresses.split(args.dispatcher)[0]
    ):
        _log.warning(
            "Only trainers on this machine can reach %s. For others, pass --host 0.0.0.0.", host
        )
    return host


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
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        status.show(found)


def _keygen(args: argparse.Namespace) -> None:
    path = args.path or credentials.default_path()
    if not credentials.create(path):
        raise ServiceError(f"{path} exists already. To replace a cluster's key, remove it first.")
    print(f"Made the key {credentials.load(path)}.")
    print("Copy it to every machine of the cluster; FEEDLINE_CREDENTIALS can name its place.")


def _demo(args: argparse.Namespace) -> None:
    from feedline.demo import run

    run(args.folder, args.images)


def _number(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number from {minimum} to {maximum}"
            )
        return int(text)

    return parse


def _address(text: str) -> str:
    try:
        return addresses.normal(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _port_range(text: str) -> list[int]:
    first, _, last = text.partition("-")
    start = _number(1, 65535)(first)
    return [start, _number(start, 65535)(last or first)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="feedline", description="A data service for machine learning."
    )
    parser.set_defaults(quiet=False, lifeline=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__[1:], help=summary, description=summary)
        sub.set_defaults(run=run)
        if run in (_dispatcher, _worker):
            sub.add_argument(
                "--host", default="127.0.0.1", help="listen here (default: %(default)s)"
            )
            sub.add_argument("--quiet", action="store_true", help="log only warnings and errors")
            sub.add_argument("--lifeline", type=int, help=argparse.SUPPRESS)
        return sub

    add = command(_dispatcher, "run a cluster's dispatcher").add_argument
    add("--port", type=_number(0, 65535), default=5050, help="0 picks one (default: %(default)s)")
    add("--work-dir", type=Path, metavar="DIR", help="for the journal (default: your state folder)")
    add("--address-file", type=Path, metavar="F", help="write HOST:PORT here once it listens")

    add = command(_worker, "run a worker: one executor for each core").add_argument
    add("--dispatcher", type=_address, required=True, metavar="HOST:PORT")
    add("--processes", type=_number(1, 1024), metavar="N", help="executors (default: the cores)")
    add("--advertise-host", metavar="H", help="where trainers connect, if that is not --host")
    add("--port-range", type=_port_range, default=[0, 0], metavar="A-B", help="default: any")
    add("--tag", action="append", default=[], metavar="T", help="for target_workers; repeatable")
    add(
        "--cache-bytes",
        type=_number(0, 2**62),
        metavar="N",
        help="each executor's (default: 256 MB)",
    )
    add("--gpus", action="store_true", help="let the pipeline's functions see this machine's GPUs")

    add = command(_status, "show a cluster's workers and jobs").add_argument
    add("address", type=_address, metavar="HOST:PORT")
    add("--json", action="store_true")
    add("--wait-workers", type=_number(0, 10**6), default=0, metavar="N", help="first wait for N")
    add("--timeout", type=float, metavar="SECONDS", help="how long to wait")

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
    add("--images", type=_number(1, 10**9), default=2048, metavar="N", help="default: %(default)s")
    return parser


def main() -> None:
    args = _parser().parse_args()
    if args.lifeline is not None:
        lifeline.hold(args.lifeline)
    logging.basicConfig(format="%(asctime)s feedline: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    _log.setLevel(logging.WARNING if args.quiet else logging.INFO)
    try:
        args.run(args)
    except (ServiceError, OSError) as error:
        sys.exit(f"feedline: {error}")
    except KeyboardInterrupt:
        os._exit(130)
