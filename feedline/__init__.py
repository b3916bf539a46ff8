"""Feedline: a distributed data service for machine learning."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.client.loader import DataServiceDataset
    from feedline.cluster import LocalCluster
    from feedline.distribute import from_dataset_id, register_dataset
    from feedline.pipeline.dataset import Dataset
    from feedline.pipeline.errors import CrashError, DivergenceError, ServiceError, StateError
    from feedline.pipeline.per_process import per_process

__all__ = [
    "CrashError",
    "DataServiceDataset",
    "Dataset",
    "DivergenceError",
    "LocalCluster",
    "ServiceError",
    "StateError",
    "from_dataset_id",
    "per_process",
    "register_dataset",
]

# Imported on first use: a dispatcher needs no NumPy, and a pipeline in one process no gRPC.
_HOMES = {
    "DataServiceDataset": "client.loader",
    "Dataset": "pipeline.dataset",
    "LocalCluster": "cluster",
    "from_dataset_id": "distribute",
    "per_process": "pipeline.per_process",
    "register_dataset": "distribute",
}

# Python finds this folder first when it runs in a checkout, where the subpackages lie beside it.
if os.path.exists(os.path.join(__path__[0], os.pardir, "protos", "executor.proto")):
    __path__.append(os.path.dirname(__path__[0]))


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("feedline")
    if name == "images":
        return importlib.import_module("feedline.images")
    if name not in __all__:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    home = importlib.import_module(f"feedline.{_HOMES.get(name, 'pipeline.errors')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return __all__
