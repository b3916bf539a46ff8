"""Runs scripts as a user would. As a script, it is torchrun with its store bound to loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from harness import signal_tree

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def python(*arguments, address=None, check=True):
    env = {**os.environ, "PYTHONPATH": str(TESTS), "FEEDLINE_ADDRESS": address or ""}
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as child:
        try:
            out, errors = child.communicate(timeout=110)
        except BaseException:
            signal_tree(child.pid, signal.SIGKILL)
            raise
    assert not (check and child.returncode), out + errors
    return subprocess.CompletedProcess(command, child.returncode, out, errors)


def torchrun(ranks, *arguments, **options):
    return python("-P", __file__, f"--nproc-per-node={ranks}", *arguments, **options)


if __name__ == "__main__":
    from torch.distributed import TCPStore, run

    # torchrun's own store would listen on every interface. It shares one that has its port.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
