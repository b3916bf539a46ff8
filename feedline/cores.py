"""How many cores this process may use."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores() -> int:
    """The smaller of the affinity mask and any cgroup's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]))


def _quotas(membership: Path, root: Path) -> list[int]:
    quotas = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(path), *Path(path).parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                folder = root / controllers / group.relative_to("/")
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                quotas += [math.ceil(int(quota) / int(period))] * (int(quota) > 0)
    return quotas
