"""Parsing the command line: flags that may be environment variables, and their values."""

import argparse
import ipaddress
import math
import os
from collections.abc import Callable
from typing import Any, NoReturn

from feedline.transport import addresses

_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Parser(argparse.ArgumentParser):
    """Its errors take one line, and its settings fall back on the environment."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._settings: list[tuple[argparse.Action, Callable[[str], Any], Any, bool]] = []

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.rstrip('.')}. See `{self.prog} --help`.\n")

    def setting(
        self,
        flag: str,
        parse: Callable[[str], Any],
        default: Any = None,
        *,
        required: bool = False,
        **options: Any,
    ) -> None:
        """A flag such as --work-dir, for which FEEDLINE_WORK_DIR stands in."""
        if "action" not in options:
            options["type"] = parse
        self._settings.append((self.add_argument(flag, **options), parse, default, required))

    def switch(self, flag: str, help: str) -> None:
        self.setting(flag, _truth, False, action=argparse.BooleanOptionalAction, help=help)

    def complete(self, args: argparse.Namespace) -> None:
        """Gives a value to each setting that no flag gave one."""
        for action, parse, default, required in self._settings:
            if getattr(args, action.dest) is not None:
                continue
            variable = f"FEEDLINE_{action.dest.upper()}"
            text = "" if args.no_environment else os.environ.get(variable, "").strip()
            # Kubernetes sets FEEDLINE_PORT=tcp://... in every pod beside a Service of that name.
            if variable.endswith("_PORT") and text.startswith("tcp://"):
                text = ""
            if required and not text:
                self.error(f"pass {action.option_strings[0]} {action.metavar}, or set {variable}")
            try:
                setattr(args, action.dest, parse(text) if text else default)
            except argparse.ArgumentTypeError as error:
                self.error(f"variable {variable}: {error}")


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_TRUTHS)}")
    return _TRUTHS[text.lower()]


def number(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or len(text) > 20 or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number from {minimum} to {maximum}"
            )
        return int(text)

    return parse


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def address(text: str) -> str:
    try:
        return addresses.normal(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def host(text: str) -> str:
    name = text.strip("[]")
    try:
        if ":" in name:
            ipaddress.IPv6Address(name)
        return addresses.split(addresses.join(name, 1))[0]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a host's name or IP address, without a port"
        ) from None


def port_range(text: str) -> list[int]:
    first, _, last = text.partition("-")
    start = number(1, 65535)(first)
    return [start, number(start, 65535)(last or first)]


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]
