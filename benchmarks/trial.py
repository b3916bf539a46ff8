"""One measurement of one row in a fresh interpreter, so that no system warms or slows another."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from workload import Figures, Row, Workload
from workloads import WORKLOADS

RESULT = "figures.json"


class TrialFailed(Exception):
    """The row gave no figures. The message ends with the last of its output."""


def run(workload: Workload, row: Row) -> Figures:
    """Measures `row` with a scratch folder as its working directory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        log, result = Path(scratch, "log"), Path(scratch, RESULT)
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, __file__, workload.name, row.name],
                cwd=scratch,
                env=os.environ | {"FEEDLINE_CREDENTIALS": str(Path(scratch, "cluster.pem"))},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            outcome = f"exit status {process.wait(workload.timeout_seconds)}"
        except subprocess.TimeoutExpired:
            outcome = f"no end after {workload.timeout_seconds} s"
        finally:
            # A worker that outlived its trial would take a core from the next one.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if not result.exists():
            last_lines = log.read_text(errors="replace").splitlines()[-20:]
            raise TrialFailed("\n".join([outcome, *last_lines]))
        return json.loads(result.read_text())


def main(workload_name: str, row_name: str) -> None:
    (row,) = (row for row in WORKLOADS[workload_name].rows if row.name == row_name)
    Path(RESULT).write_text(json.dumps(row.measure()))


if __name__ == "__main__":
    main(*sys.argv[1:])
