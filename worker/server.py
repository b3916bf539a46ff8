"""Runs a worker until it is told to stop, or has been idle for long enough."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import time

from feedline.transport import credentials, idle
from feedline.worker.advertising import advertised_host
from feedline.worker.settings import Settings
from feedline.worker.supervisor import Supervisor

_log = logging.getLogger("feedline.worker")
_KEY_PATIENCE_SECONDS = 15


async def serve(settings: Settings, http: tuple[str, int] | None, idle_exit: float | None) -> None:
    """SIGINT stops it at once. After SIGTERM, executors first answer the reads that they have."""
    supervisor: Supervisor | None = None

    async def work() -> None:
        nonlocal supervisor
        host = await advertised_host(settings.host, settings.advertise_host, settings.dispatcher)
        key = await _awaited_key()
        supervisor = Supervisor(dataclasses.replace(settings, advertise_host=host), key)
        await supervisor.run()

    def drain() -> None:
        if supervisor is None:
            working.cancel()
        else:
            supervisor.drain()

    async def drain_when_idle() -> None:
        await idle.until_idle(idle_exit, lambda: supervisor.busy_at() if supervisor else 0)
        _log.info("Leaving after %g s with no consumer", idle_exit)
        drain()

    with contextlib.ExitStack() as stack:
        if http is not None:
            from feedline.transport import http_server  # Slow to import.

            def readiness() -> http_server.Response:
                if supervisor and supervisor.joined:
                    return http_server.OK
                return http_server.unavailable(f"It has not joined {settings.dispatcher}.")

            url = stack.enter_context(http_server.serving(*http, {"/readyz": readiness}))
            _log.info("Answering probes at %s", url)
        working = asyncio.create_task(work())
        stack.callback(asyncio.create_task(drain_when_idle()).cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, working.cancel)
        await asyncio.wait([working])
        if not working.cancelled():
            working.result()


async def _awaited_key() -> credentials.Key:
    """A dispatcher that is started at the same moment is about to make the key."""
    deadline, path = time.monotonic() + _KEY_PATIENCE_SECONDS, credentials.default_path()
    if _is_missing(path):
        _log.warning("Waiting %d s for a cluster key to appear at %s", _KEY_PATIENCE_SECONDS, path)
    while _is_missing(path) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return credentials.load()


def _is_missing(path: os.PathLike[str]) -> bool:
    """A key that is out of reach for another reason is not worth waiting for."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
