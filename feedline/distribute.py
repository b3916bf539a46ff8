"""From a dataset and an address to a loader."""

import os
from collections.abc import Sequence
from typing import Any

from feedline.client.dispatcher import call_once
from feedline.client.loader import DataServiceDataset
from feedline.client.options import Options, world_size
from feedline.client.remote import Remote
from feedline.cluster import private_address
from feedline.inline import Inline
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.op import Op
from feedline.pipeline.planner import plan_of
from feedline.protos.dispatcher_pb2 import DatasetName
from feedline.transport import addresses, bundle
from feedline.transport.limits import MAX_NAME

INLINE = "inline"


def distribute(dataset: Dataset, address: str | None, **given: Any) -> DataServiceDataset:
    options, op, address = Options.of(given), _op_of(dataset), _named(address)
    if address in (None, INLINE) and options.mode == "queue" and world_size() > 1:
        raise ValueError(
            "Without a cluster's address each rank would have a queue of its own, and read all "
            "the data. Give an address, or pass consumer_index and num_consumers."
        )
    plan = plan_of(op)
    if address == INLINE:
        return DataServiceDataset(plan, options, lambda: Inline(op, options))
    packed = bundle.pack(op, plan, options.modules, comparable=options.job_name is not None)
    return DataServiceDataset(
        plan, options, lambda: Remote(address or private_address(), packed, options)
    )


def register_dataset(
    address: str | None,
    ds: Dataset,
    dataset_id: str | None = None,
    *,
    py_modules: Sequence[bundle.Named] = (),
    timeout: float = Options.timeout,
) -> str:
    """Stores a pipeline on the dispatcher, and returns the id under which others can read it.

    >>> with LocalCluster(workers=1) as cluster:
    ...     name = register_dataset(cluster.address, Dataset.range(3))
    ...     list(from_dataset_id(cluster.address, name))
    [0, 1, 2]
    """
    # These two are checked as options are, without the checks that concern a reader.
    options = Options(consumer_index=0, num_consumers=1, py_modules=py_modules, timeout=timeout)
    op = _op_of(ds)
    packed = bundle.pack(op, plan_of(op), options.modules, comparable=True)
    packed.info.id = packed.info.fingerprint if dataset_id is None else _checked_id(dataset_id)
    packed.info.kept = True
    return str(call_once(_cluster(address), lambda stub: stub.Register(packed.parts()), timeout).id)


def from_dataset_id(address: str | None, dataset_id: str, **given: Any) -> DataServiceDataset:
    """A loader for a registered pipeline. It takes the options of `distribute`, and no code.

    >>> name = register_dataset(None, Dataset.range(4), "four")
    >>> list(from_dataset_id(None, "four", consumer_index=1, num_consumers=2))
    [1, 3]
    """
    options, name, cluster = (
        Options.of(given),
        DatasetName(id=_checked_id(dataset_id)),
        _cluster(address),
    )
    if options.modules:
        raise ValueError("Pass py_modules to register_dataset: the code travels with the pipeline.")
    info = call_once(cluster, lambda stub: stub.Describe(name), options.timeout)
    packed = bundle.Packed(info)
    return DataServiceDataset(
        bundle.plan_in(info), options, lambda: Remote(cluster, packed, options)
    )


def _op_of(dataset: Dataset) -> Op:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"Only a Dataset can be sent to a cluster, not a {type(dataset).__name__}.")
    if dataset._op.services:
        raise ValueError("This dataset already reads from a service. Distribute a pipeline once.")
    return dataset._op


def _named(address: str | None) -> str | None:
    address = os.environ.get("FEEDLINE_ADDRESS") or None if address is None else address
    return address if address in (None, INLINE) else addresses.normal(address)


def _cluster(address: str | None) -> str:
    if (address := _named(address)) == INLINE:
        raise ValueError('A dataset is registered with a dispatcher, and "inline" has none.')
    return address or private_address()


def _checked_id(dataset_id: Any) -> str:
    if not isinstance(dataset_id, str) or not 0 < len(dataset_id) <= MAX_NAME:
        raise ValueError(
            f"A dataset id is a string of 1 to {MAX_NAME} characters, not {dataset_id!r}."
        )
    return dataset_id
