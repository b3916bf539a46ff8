"""Makes a child process end with its parent, even a parent that is killed with SIGKILL."""

import fcntl
import os
import select
import signal
import threading


def hold(descriptor: int) -> None:
    """Ends this process when the pipe that it reads from `descriptor` is closed."""
    os.set_inheritable(descriptor, False)
    # On Linux the kernel's SIGIO ends the process, also while a function holds the GIL.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        poll.poll()
        os._exit(0)

    threading.Thread(target=watch, name="feedline-lifeline", daemon=True).start()
