"""Runs a dispatcher until it is told to stop."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
from pathlib import Path

import platformdirs
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from feedline.dispatcher.journal import Journal
from feedline.dispatcher.service import Service
from feedline.dispatcher.state import State
from feedline.dispatcher.status import status_of
from feedline.pipeline.errors import ServiceError
from feedline.protos import dispatcher_pb2, dispatcher_pb2_grpc
from feedline.transport import addresses, channels, credentials, idle

_log = logging.getLogger("feedline.dispatcher")


async def serve(
    host: str,
    port: int,
    work_dir: Path | None,
    address_file: Path | None,
    http: tuple[str, int] | None,
    idle_exit: float | None,
) -> None:
    key = credentials.load_or_create()
    server, bound = channels.listen(host, [port], key)
    if work_dir is None and port:  # Nobody could find a dispatcher on a random port again.
        name = f"dispatcher-{socket.gethostname()}-{host}-{port}"
        work_dir = platformdirs.user_state_path("feedline") / name
    journal = Journal(work_dir)
    service = Service(journal)
    dispatcher_pb2_grpc.add_DispatcherServicer_to_server(service, server)  # type: ignore[no-untyped-call]
    await _add_health_service(server)
    await server.start()
    running = asyncio.create_task(service.run())
    idling = asyncio.create_task(idle.until_idle(idle_exit, lambda: _busy_at(service.state)))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        with contextlib.ExitStack() as stack:
            address = addresses.shown(host, bound)
            if http is not None:
                # Slow to import, and a local cluster needs neither.
                from feedline.dispatcher.http import routes
                from feedline.transport.http_server import serving

                url = stack.enter_context(serving(*http, routes(lambda: status_of(service.state))))
                _log.info("Status page at %s", url)
            if address_file is not None:
                _write_whole(address_file, f"{address}\n")
            _log.info(
                "Dispatcher ready at %s, with key %s and journal %s", address, key, journal.path
            )
            await asyncio.wait([running, idling], return_when=asyncio.FIRST_COMPLETED)
            if idling.done():
                _log.info("Leaving after %g s with no job", idle_exit)
            elif not running.cancelled():
                running.result()
    finally:
        running.cancel()
        idling.cancel()
        await server.stop(0)
        # The handlers see their calls end a moment later, and cancelling them would be noisy.
        if handlers := asyncio.all_tasks() - {asyncio.current_task(), running}:
            await asyncio.wait(handlers, timeout=1)
        journal.close()


async def _add_health_service(server: object) -> None:
    servicer = health.aio.HealthServicer()
    for name in ("", dispatcher_pb2.DESCRIPTOR.services_by_name["Dispatcher"].full_name):
        await servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)


def _busy_at(state: State) -> float:
    """A job that came and went since the last look has left its time on its dataset."""
    if state.jobs:
        return math.inf
    return max((dataset.used_at for dataset in state.datasets.values()), default=0)


def _write_whole(path: Path, text: str) -> None:
    """Whoever waits for the file never sees half of it."""
    try:
        if path.exists() and not path.is_file():  # A pipe, or /dev/stdout.
            path.write_text(text)
            return
        draft = path.with_name(f".{path.name}.draft")
        draft.write_text(text)
        draft.replace(path)
    except OSError as error:
        raise ServiceError(
            f"Cannot write the address to {path}: {error.strerror}. Choose another --address-file."
        ) from None
