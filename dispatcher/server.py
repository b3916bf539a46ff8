"""Runs a dispatcher until it is told to stop."""

import asyncio
import logging
import signal
import socket
from pathlib import Path

import platformdirs

from feedline.dispatcher.journal import Journal
from feedline.dispatcher.service import Service
from feedline.protos import dispatcher_pb2_grpc
from feedline.transport import addresses, channels, credentials

_log = logging.getLogger("feedline.dispatcher")


async def serve(host: str, port: int, work_dir: Path | None, address_file: Path | None) -> None:
    key = credentials.load_or_create()
    server, bound = channels.listen(host, [port], key)
    if work_dir is None and port:  # Nobody could find a dispatcher on a random port again.
        name = f"dispatcher-{socket.gethostname()}-{host}-{port}"
        work_dir = platformdirs.user_state_path("feedline") / name
    journal = Journal(work_dir)
    service = Service(journal)
    dispatcher_pb2_grpc.add_DispatcherServicer_to_server(service, server)  # type: ignore[no-untyped-call]
    await server.start()
    running = asyncio.create_task(service.run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        address = addresses.join(
            socket.gethostname() if addresses.is_wildcard(host) else host, bound
        )
        if address_file is not None:
            _write_whole(address_file, f"{address}\n")
        _log.info("Dispatcher ready at %s, with key %s and journal %s", address, key, journal.path)
        await asyncio.wait([running])
        if not running.cancelled():
            running.result()
    finally:
        await server.stop(0)
        # The handlers see their calls end a moment later, and cancelling them would be noisy.
        if handlers := asyncio.all_tasks() - {asyncio.current_task(), running}:
            await asyncio.wait(handlers, timeout=1)
        journal.close()


def _write_whole(path: Path, text: str) -> None:
    """Whoever waits for the file never sees half of it."""
    if path.exists() and not path.is_file():  # A pipe, or /dev/stdout.
        path.write_text(text)
        return
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)
