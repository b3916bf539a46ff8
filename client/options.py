"""The options of `distribute`, and the checks that need no cluster."""

import difflib
import logging
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from feedline.pipeline import checks
from feedline.pipeline.planner import Layout, Plan
from feedline.transport.buffers import compressor
from feedline.transport.bundle import Named
from feedline.transport.limits import MAX_LANES, MAX_NAME, MAX_RANKS

_log = logging.getLogger("feedline")

LAST_STEP_ADVICE = (
    'Pass last_step="drop" (training), "pad" (equal steps; see with_padding_flag) or "uneven" '
    "(each element exactly once)."
)


@dataclass(frozen=True)
class Options:
    job_name: str | None = None
    consumer_index: int | None = None
    num_consumers: int | None = None
    last_step: str | None = None
    trainer_id: str | int | None = None
    start: str = "beginning"
    processing_mode: str = "dynamic"
    lanes: int | None = None
    block_length: int | None = None
    max_outstanding_requests: int | None = None
    max_buffer_bytes: int | None = None
    task_refresh_interval_hint_ms: int | None = None
    target_workers: str | Sequence[str] = "auto"
    data_transfer_protocol: str = "auto"
    compression: str | None = None
    py_modules: Named | Sequence[Named] = ()
    timeout: float = 600

    @staticmethod
    def of(given: dict[str, Any]) -> "Options":
        names = [field.name for field in fields(Options)]
        for name in given.keys() - names:
            close = difflib.get_close_matches(name, names, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"The options are {names}."
            raise TypeError(f"There is no option {name!r}. {advice}")
        return Options(**given)

    def __post_init__(self) -> None:
        self._check_consumer()
        self._number("lanes", 1, MAX_LANES)
        self._number("block_length", 1, MAX_RANKS * 16)
        self._number("max_outstanding_requests", 1)
        self._number("max_buffer_bytes", 1)
        self._number("task_refresh_interval_hint_ms", 1, 2**31)
        checks.one_of("processing_mode", self.processing_mode, "dynamic", "off")
        checks.one_of(
            "data_transfer_protocol", self.data_transfer_protocol, "auto", "grpc", "shm", "tcp"
        )
        if checks.one_of("compression", self.compression, None, "lz4", "zstd"):
            compressor(str(self.compression))
        if not (isinstance(self.timeout, numbers.Real) and self.timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        target = self.target_workers
        tags = isinstance(target, list | tuple | set) and all(isinstance(t, str) for t in target)
        if not tags and target not in ("auto", "any", "local"):
            raise ValueError(
                f'target_workers must be "auto", "any", "local" or a list of tags, not {target!r}.'
            )

    def _number(self, name: str, minimum: int, maximum: int = checks.MAX_POSITION) -> None:
        value = checks.optional_integer(name, getattr(self, name), minimum, maximum)
        object.__setattr__(self, name, value)

    def _check_consumer(self) -> None:
        if (self.consumer_index is None) != (self.num_consumers is None):
            raise ValueError("Pass both consumer_index and num_consumers, or neither.")
        self._number("num_consumers", 1, MAX_RANKS)
        self._number("consumer_index", 0, self.count - 1)
        checks.one_of("last_step", self.last_step, None, "drop", "pad", "uneven")
        for name, value in (("job_name", self.job_name), ("trainer_id", self.trainer or None)):
            if value is not None and not (isinstance(value, str) and 0 < len(value) <= MAX_NAME):
                raise ValueError(f"{name} must be a string of 1 to {MAX_NAME} characters.")
        if self.trainer_id is not None and (self.job_name is None or not self.trainer):
            raise ValueError("trainer_id must not be empty, and needs the job_name that is shared.")
        if checks.one_of("start", self.start, "beginning", "live") == "live":
            if self.trainer_id is None or self.count > 1:
                raise ValueError('start="live" is for a trainer_id that has one rank.')
        if self.job_name is None and self.num_consumers is None and world_size() > 1:
            raise ValueError(
                f"WORLD_SIZE is {world_size()}, and every rank would read the same data. Pass "
                "consumer_index and num_consumers; to read all of it on purpose, pass 0 and 1."
            )

    @property
    def mode(self) -> str:
        if self.trainer_id is not None:
            return "broadcast"
        return "queue" if self.job_name is not None and self.num_consumers is None else "ranks"

    @property
    def index(self) -> int:
        return self.consumer_index or 0

    @property
    def count(self) -> int:
        return self.num_consumers or 1

    @property
    def trainer(self) -> str:
        return "" if self.trainer_id is None else str(self.trainer_id)

    @property
    def tags(self) -> list[str]:
        return [] if isinstance(self.target_workers, str) else sorted(self.target_workers)

    @property
    def modules(self) -> Sequence[Named]:
        named = self.py_modules or ()
        return named if isinstance(named, list | tuple) else [named]  # type: ignore[list-item]

    def layout(self, plan: Plan) -> Layout:
        """0 lanes asks the dispatcher for one on each executor."""
        sharded, per_step = self.processing_mode == "dynamic", plan.batches_per_step
        if sharded and plan.indexed:
            return Layout(1, 1)
        if per_step and per_step > 1 and per_step % self.count:
            raise ValueError(
                f"{self.count} ranks do not divide batches_per_step={per_step}, so a step would "
                "mix buckets. Make it a multiple of num_consumers."
            )
        block = self.block_length or per_step or (self.count if plan.windowed else 1)
        if not sharded:
            return Layout(self.lanes or 0, block, sharded=False)
        if not plan.divisible and self.lanes != 1:
            _log.warning("This job runs in one lane, on one executor, because %s.", plan.reason)
        return Layout((plan.divisible and self.lanes) or plan.lanes, block)

    def check_last_step(self, endless: bool, remaining: int | None) -> None:
        """There is no default, since each choice is wrong for some use."""
        if self.last_step or self.count == 1 or endless:
            return
        if remaining is None:
            raise ValueError(
                f"The number of elements is not known, and may not divide among {self.count} "
                f"ranks. {LAST_STEP_ADVICE}"
            )
        if remaining % self.count:
            raise ValueError(
                f"{remaining} elements do not divide among {self.count} ranks. {LAST_STEP_ADVICE}"
            )


def world_size(variable: str = "WORLD_SIZE") -> int:
    value = os.environ.get(variable, "").strip()
    return max(1, int(value)) if value.isdecimal() else 1
