"""Ray Data."""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any
from unittest import mock

import numpy as np

from measure import Meter
from systems import WORKERS
from workload import Figures

BLOCKS = 2000  # Enough for any window. Ray plans every block before it runs the first.


@cache
def start() -> Any:
    """Starts Ray until this process exits: an earlier shutdown crashes its prefetch threads."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, keeps Ray on loopback on Linux.
        RAY_TMPDIR=os.getcwd(),
    )
    import ray

    # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
    # probes the cloud providers' metadata addresses. Ray Data does not need that process.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            address="local",
            num_cpus=WORKERS,
            object_store_memory=2 * 10**9,  # A small store is soon reusing pages it has faulted in.
            include_dashboard=False,
            log_to_driver=False,
        )
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray.data


def pipeline(make_columns: Callable[[list[int]], dict[str, np.ndarray]], block_size: int) -> Any:
    """A dataset in which each task turns `block_size` indices into a block of rows."""
    indices = start().range(BLOCKS * block_size, override_num_blocks=BLOCKS)
    # With no batch size Ray fuses this with the read. Apart, the read keeps one of the two cores.
    return indices.map_batches(lambda rows: make_columns(rows["id"].tolist()), batch_size=None)


def measure(meter: Meter, elements: Iterable[Any]) -> Figures:
    """With a longer warm-up: Ray is well below its rate until it has been once round its store."""
    return replace(meter, warm_up_seconds=4)(nullcontext(elements))
