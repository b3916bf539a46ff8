"""Every workload, by name. To add one, write a module with a `WORKLOADS` list and name it here."""

from workloads import (
    busy_trainer,
    coordinated_reads,
    corrupt_jpeg,
    jpeg,
    large_batches,
    matrix,
    memory,
    next_epoch,
    pause,
    readers,
    resume,
    scale_out,
    scaling,
    shared_job,
    slow_worker,
    small_elements,
    text,
    worker_start,
)

_MODULES = [
    large_batches,
    small_elements,
    jpeg,
    text,
    scale_out,
    busy_trainer,
    memory,
    next_epoch,
    worker_start,
    scaling,
    corrupt_jpeg,
    shared_job,
    coordinated_reads,
    resume,
    slow_worker,
    pause,
    readers,
    matrix,
]
WORKLOADS = {workload.name: workload for module in _MODULES for workload in module.WORKLOADS}
