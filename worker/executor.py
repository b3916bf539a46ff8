"""An executor process. Its supervisor starts it, and it ends with its supervisor."""

import faulthandler
import gc
import json
import logging
import os
import signal
import socket
import sys
import traceback

from feedline.pipeline.errors import ServiceError
from feedline.transport import background, credentials, lifeline
from feedline.worker.breadcrumb import Breadcrumb
from feedline.worker.compute import Compute
from feedline.worker.service import Service
from feedline.worker.settings import DRAIN_SECONDS, Settings

_SWITCH_SECONDS = 0.0005
"""By default a busy function would hold up every step of a call for 5 ms."""


def main() -> None:
    settings = Settings(**json.loads(sys.argv[1]))
    lifeline_end, report_end, crumb = map(int, sys.argv[2:])
    del sys.argv[1:]  # A user's module may parse it.
    lifeline.hold(lifeline_end)
    faulthandler.enable()
    logging.basicConfig(format=f"feedline executor {os.getpid()}: %(message)s")
    sys.setswitchinterval(_SWITCH_SECONDS)
    compute = Compute()

    async def start() -> Service:
        service = Service(settings, credentials.load(), compute, Breadcrumb(crumb))
        await service.start()
        return service

    async def drain() -> None:
        await service.drain(DRAIN_SECONDS)
        os._exit(0)

    with socket.socket(fileno=report_end) as report:
        try:
            service = background.submit(start()).result()
        except ServiceError as error:
            report.sendall(json.dumps({"error": str(error)}).encode())
            os._exit(1)
        signal.signal(signal.SIGTERM, lambda *_: background.submit(drain()))
        report.sendall(json.dumps({"address": service.address}).encode())
    gc.freeze()  # What is here now stays, so full collections need not look through it.
    try:
        compute.run()
    except BaseException:  # User code called sys.exit, which counts as a crash.
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main()
