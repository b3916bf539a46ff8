"""Addresses as users write them, and which host this is."""

import contextlib
import functools
import re
import socket
from pathlib import Path

_ADDRESS = re.compile(r"(?:grpc://)?(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})/?", re.ASCII)


def split(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError(f'An address is HOST:PORT, such as "localhost:5050", not {address!r}.')
    return match[1].strip("[]"), int(match[2])


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def normal(address: str) -> str:
    return join(*split(address))


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def route_to(address: str) -> str:
    """This host's address on the way to `address`. Nothing is sent."""
    family, kind, _, _, target = socket.getaddrinfo(*split(address), type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


@functools.cache
def this_host() -> str:
    """The host's name, made unique where machines of one image share a name."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}"
    return socket.gethostname()
