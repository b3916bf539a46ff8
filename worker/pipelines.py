"""Loads the pipelines that an executor is sent."""

import pickle
import sys
import traceback
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import xxhash

from feedline.pipeline.errors import ServiceError
from feedline.pipeline.op import Op
from feedline.protos.executor_pb2 import Bundle
from feedline.transport.bundle import PYTHON
from feedline.worker.code import Code

_codes: "weakref.WeakValueDictionary[str, Code]" = weakref.WeakValueDictionary()


@dataclass
class Pipeline:
    op: Op
    code: Code
    drawing: set[Hashable] = field(default_factory=set)


def load(data: bytes, worker: str) -> Pipeline:
    try:
        bundle = Bundle.FromString(data)
        if bundle.python != PYTHON:  # Unpickling another version's bytecode can crash.
            raise ServiceError(
                f"Worker {worker} runs Python {PYTHON}, and the pipeline was made with Python "
                f"{bundle.python}. Use one minor version on trainers and workers."
            )
        origins = repr(sorted(bundle.origins.items())).encode()
        version = xxhash.xxh3_128_hexdigest(bundle.modules + origins)
        code = _codes.get(version) or Code(version, bundle.modules, bundle.origins)
        _codes[version] = code
        code.activate()
        return Pipeline(pickle.loads(bundle.pickle), code)
    except ServiceError:
        raise
    except ModuleNotFoundError as error:
        raise ServiceError(missing_module(error, worker)) from None
    except (Exception, SystemExit):
        message = f"Worker {worker} cannot load the pipeline:\n\n{traceback.format_exc()}"
        raise ServiceError(message) from None


def missing_module(error: ModuleNotFoundError, worker: str) -> str:
    return (
        f"Worker {worker} has no module {error.name!r}. Install its package for {sys.executable} "
        "there, or name the module in py_modules if it is your own."
    )
