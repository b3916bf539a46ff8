"""Which host a worker tells trainers to connect to, and whether they could."""

import asyncio
import logging
import socket
import time

from feedline.pipeline.errors import ServiceError
from feedline.transport import addresses, background

_log = logging.getLogger("feedline.worker")
_RETRY_SECONDS = 0.5
_COMPLAINT_SECONDS = 30


async def advertised_host(host: str, named: str | None, dispatcher: str) -> str:
    """`named` is --advertise-host. It waits while the dispatcher's name does not resolve."""
    complain_at = 0.0
    while True:
        try:
            return await background.in_thread(_choose, host, named, dispatcher)
        except OSError as error:
            if time.monotonic() > complain_at:
                complain_at = time.monotonic() + _COMPLAINT_SECONDS
                _log.warning("Waiting for a route to the dispatcher at %s: %s", dispatcher, error)
        await asyncio.sleep(_RETRY_SECONDS)


def _choose(host: str, named: str | None, dispatcher: str) -> str:
    if named and not addresses.is_wildcard(named):
        if _means_loopback(host) and not _means_loopback(named):
            raise ServiceError(
                f"Trainers could not reach this worker at {named}, because it listens only on "
                f"{host}. Pass --host 0.0.0.0."
            )
        return named  # Even loopback: a container's ports may be published there.
    chosen = addresses.route_to(dispatcher) if addresses.is_wildcard(host) else host
    if not _means_loopback(chosen):
        return chosen
    if not addresses.is_this_machine(dispatcher):
        raise ServiceError(
            f"Trainers on other machines could not reach this worker at {chosen}, and the "
            f"dispatcher {dispatcher} is on another machine. Pass --host 0.0.0.0, or "
            f"--advertise-host {chosen} if all trainers run on this one."
        )
    if chosen != host or not addresses.is_loopback(addresses.split(dispatcher)[0]):
        fix = "--host 0.0.0.0" if chosen == host else "--advertise-host"
        _log.warning(
            "Only trainers on this machine can reach %s. For others, pass %s.", chosen, fix
        )
    return chosen


def _means_loopback(host: str) -> bool:
    try:
        return all(map(addresses.is_loopback, addresses.resolve(host)))
    except socket.gaierror:  # It may be a name that only the trainers know.
        return False
