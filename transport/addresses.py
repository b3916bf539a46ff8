"""Addresses as users write them, and which host this is."""

import contextlib
import functools
import ipaddress
import re
import socket
from pathlib import Path

_ADDRESS = re.compile(r"(?:grpc://)?(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})/?", re.ASCII)
_BAD_LABEL = re.compile(r"^\.|\.\.|[^.]{64}")


def split(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if not match or not 0 < int(match[2]) < 65536 or _BAD_LABEL.search(match[1]):
        raise ValueError(f'An address is HOST:PORT, such as "localhost:5050", not {address!r}.')
    return match[1].strip("[]"), int(match[2])


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def normal(address: str) -> str:
    return join(*split(address))


def shown(host: str, port: int) -> str:
    """An address to connect to, for a server that listens on `host`."""
    return join(socket.gethostname() if is_wildcard(host) else host, port)


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    """By its spelling alone: nothing is looked up."""
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)]


def route_to(address: str) -> str:
    """This host's address on the way to `address`. Nothing is sent."""
    family, kind, _, _, target = socket.getaddrinfo(*split(address), type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_this_machine(address: str) -> bool:
    """Raises `OSError` if the name does not resolve."""
    host, port = split(address)
    for target in resolve(host):
        with contextlib.suppress(OSError):  # There is always a route to an address of one's own.
            if is_loopback(source := route_to(join(target, port))) or source == target:
                return True
    return False


def host_name(host: str) -> str:
    """What people call a host that `this_host` has named."""
    return host.partition("/")[0]


@functools.cache
def this_host() -> str:
    """The host's name, made unique where machines of one image share a name."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}"
    return socket.gethostname()
