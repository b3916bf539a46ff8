"""One consumer's reads on the compute thread: from a request to a packed reply."""

import time
import traceback
from collections.abc import Mapping

from feedline.pipeline import keys
from feedline.pipeline.chunk import Failure, failures_in
from feedline.pipeline.errors import DivergenceError, ServiceError, StateError
from feedline.pipeline.rows import as_list
from feedline.protos.executor_pb2 import Read, Reply
from feedline.transport.carriers import Packed, Parcel, Sender
from feedline.worker import pipelines
from feedline.worker.breadcrumb import Breadcrumb
from feedline.worker.compute import Unfinished
from feedline.worker.job import Entries
from feedline.worker.library import Held

_TURN_SECONDS = 0.1
_ABANDON_SECONDS = 1.0
"""Stopping a read loses its cursor, which others may share, so a short one is left to finish."""


class _Abandoned(BaseException):
    pass


class Reading:
    def __init__(
        self, worker: str, job: str, held: Held, sender: Sender, crumb: Breadcrumb
    ) -> None:
        self.closed = False
        self._worker = worker
        self._job = job
        self._held = held
        self._sender = sender
        self._crumb = crumb
        self._began = 0.0

    def answer(self, read: Read, parcels: Mapping[int, Parcel]) -> Packed:
        """`parcels` are the leftovers that other executors sent for a read of the closing lane."""
        packed: Packed | None
        try:
            packed = self._answer(read, parcels)
        except DivergenceError:
            packed = Reply(diverged=True), []
        except (ServiceError, StateError, _Abandoned) as error:
            packed = Reply(error=str(error) or "The read was abandoned."), []
        except Exception:
            packed = Reply(error=f"On worker {self._worker}:\n{traceback.format_exc()}"), []
        if read.careful:
            self._crumb.drop(self._job, 0)
        if packed is None:
            raise Unfinished
        return packed

    def _answer(self, read: Read, parcels: Mapping[int, Parcel]) -> Packed | None:
        job, self._began = self._held.job, time.monotonic()
        self._held.pipeline.code.activate()
        job.retire(frozenset().union(*self._held.readers.copy().values()))
        job.runtime.check, job.runtime.announce = self._check, None
        job.runtime.crashing = frozenset(read.crashing)
        if read.careful:
            self._take_care(read)
        answer = job.read(read, self._began + _TURN_SECONDS, _opened(parcels))
        if answer is None:
            return None
        for index in failures_in(answer.elements):
            self._explain(as_list(answer.elements)[index])
        began = time.perf_counter()
        buffers = self._sender.pack(answer.elements, answer.reply)
        answer.reply.work.seconds[-1] += time.perf_counter() - began
        return answer.reply, buffers

    def _take_care(self, read: Read) -> None:
        """Leaves a trail, so that another crash can be pinned on one call or on this read."""
        positions = read.positions.SerializeToString().hex()
        whole = keys.derive(read.epoch, read.lane, read.until, positions)
        if whole in read.crashing:
            raise ServiceError(
                f"A read of epoch {read.epoch} crashed its executor three times, outside any of "
                "the pipeline's functions. Its elements may not fit in the worker's memory."
            )
        self._crumb.drop(self._job, whole)
        self._held.job.runtime.announce = lambda call: self._crumb.drop(self._job, call or whole)

    def _check(self) -> None:
        if self.closed and time.monotonic() > self._began + _ABANDON_SECONDS:
            raise _Abandoned

    def _explain(self, failure: Failure) -> None:
        if isinstance(failure.error, ModuleNotFoundError):
            note = pipelines.missing_module(failure.error, self._worker)
            if note not in getattr(failure.error, "__notes__", ()):
                failure.error.add_note(note)


def _opened(parcels: Mapping[int, Parcel]) -> dict[int, Entries]:
    """Leftovers that could not be pickled arrive as a failure, and are computed again."""
    opened = {lane: as_list(parcel.open()[:])[0] for lane, parcel in parcels.items()}
    return {lane: entries for lane, entries in opened.items() if isinstance(entries, dict)}
