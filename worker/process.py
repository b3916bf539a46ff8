"""One executor process, as its supervisor sees it."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import uuid

from feedline.pipeline.errors import ServiceError
from feedline.worker.breadcrumb import Breadcrumb
from feedline.worker.settings import Settings

_DEFAULTS = {
    # There is an executor for each core already.
    **dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"),
        "1",
    ),
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    # glibc would give each batch's pages back to the kernel, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class ExecutorProcess:
    def __init__(self, settings: Settings) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.breadcrumb = Breadcrumb()
        self._report, their_report = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        passed = (their_lifeline, their_report.fileno(), self.breadcrumb.descriptor)
        environment = {**_DEFAULTS, **os.environ, "PYTHONHASHSEED": "0"}
        arguments = [json.dumps(dataclasses.asdict(settings)), *map(str, passed)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "feedline.worker.executor", *arguments],
            env=environment if settings.gpus else {**environment, **_NO_GPUS},
            stdin=subprocess.DEVNULL,
            pass_fds=passed,
            start_new_session=True,
        )
        self.pid = self._process.pid
        their_report.close()
        os.close(their_lifeline)

    async def address(self) -> str | None:
        """Where it listens, or None if it died while starting."""
        reader, writer = await asyncio.open_connection(sock=self._report)
        with contextlib.closing(writer):
            report = json.loads(await reader.read() or "{}")
        if "error" in report:
            raise ServiceError(report["error"])
        return report.get("address")  # type: ignore[no-any-return]

    def exit_code(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def reap(self) -> tuple[str, int]:
        """Ends it and whatever it started. Returns the job and call that it was careful about."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._report.close()
        os.close(self._lifeline)
        return self.breadcrumb.pick_up()
