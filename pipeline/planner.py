"""Decides how a pipeline runs on many executors, and rewrites a stream into what one lane runs."""

import itertools
from dataclasses import dataclass, replace

from feedline.pipeline.context import Context
from feedline.pipeline.gathering import HandingOver
from feedline.pipeline.lane_count import default_lanes, size_of
from feedline.pipeline.op import Node, Op, Unary, walk
from feedline.pipeline.ops.batch import Batch
from feedline.pipeline.ops.blocks import Blocks
from feedline.pipeline.ops.concatenate import Concatenate
from feedline.pipeline.ops.filter import Filter
from feedline.pipeline.ops.group import Windows
from feedline.pipeline.ops.ignore_errors import IgnoreErrors
from feedline.pipeline.ops.interleave import Interleave
from feedline.pipeline.ops.map import Map, RandomMap, WithSeed
from feedline.pipeline.ops.mix import Sample
from feedline.pipeline.ops.pack import Pack
from feedline.pipeline.ops.prefetch import Prefetch
from feedline.pipeline.ops.repeat import Repeat
from feedline.pipeline.ops.shuffle import Shuffle
from feedline.pipeline.ops.slice import Share, Slicing, Split, Take
from feedline.pipeline.state import signature_of

_KEEPS_BLOCKS = (Map, RandomMap, WithSeed, Prefetch, IgnoreErrors)
_ANY_GROUPING = (*_KEEPS_BLOCKS, Filter, Interleave, Shuffle, Batch, Pack)
"""A repeat may move upstream of these: that changes the grouping, and not the records."""
_PER_LANE = (*_ANY_GROUPING, Windows, Repeat, Concatenate, Sample)


@dataclass(frozen=True)
class Plan:
    """What a consumer must know of a pipeline, which it can know without the pipeline's code."""

    signature: str
    indexed: bool
    endless: bool
    length: int | None
    lanes: int = 1
    reason: str = ""
    """Why that is the default number of lanes."""
    divisible: bool = True
    limit: int | None = None
    """A final `take` on an endless stream, which applies to the merged order."""
    hands_over: bool = False
    windowed: bool = False
    """Whether the elements come from the windows of a grouping op, and so can be coordinated."""
    batches_per_step: int | None = None


@dataclass(frozen=True)
class Layout:
    """How a job is cut. With the pipeline and the epoch, it fixes the order of the elements."""

    lanes: int
    block_length: int
    sharded: bool = True

    def indexed(self, pipeline: "Plan | Op") -> bool:
        """Whether any executor can compute any element. Unsharded copies are lanes."""
        return pipeline.indexed and self.sharded

    def closing(self, plan: Plan) -> bool:
        """Whether there is a closing lane."""
        endless = plan.endless or (self.sharded and plan.limit is not None)
        leftovers = self.block_length > 1 or (self.sharded and plan.hands_over)
        return self.lanes > 1 and not endless and leftovers


class _OneLaneError(Exception):
    pass


def plan_of(root: Op) -> Plan:
    plan = Plan(signature_of(root), root.indexed, root.endless, root.length)
    if root.indexed:
        return plan
    op, limit = _without_limit(root)
    windows = _final_windows(op)
    per_step = windows.buckets[2] if windows and windows.buckets else None
    plan = replace(plan, limit=limit, windowed=windows is not None, batches_per_step=per_step)
    try:
        cut = _Cutter(op, 2).cut(op)
    except _OneLaneError as reason:
        return replace(plan, reason=str(reason), divisible=False)
    lanes, why = default_lanes(op)
    hands_over = any(isinstance(each, HandingOver) and each.handover for each in walk(cut))
    return replace(plan, lanes=lanes, reason=why, hands_over=hands_over)


def lane_op(root: Op, layout: Layout) -> Op:
    """What each lane runs, the closing lane included."""
    op = _without_limit(root)[0] if layout.sharded else root
    aligned = layout.block_length > 1 and _final_windows(op) is not None
    if aligned:
        op = _with_holes(op, layout.block_length)
    if not layout.sharded:
        op = _Copy(op)
    elif layout.lanes > 1:
        op = _Cutter(op, layout.lanes).cut(op)
    if layout.block_length > 1:
        handover = -1 if layout.lanes > 1 and not op.endless else None
        op = Blocks(op, layout.block_length, holes=aligned, handover=handover)
    return op


def explanation(root: Op) -> str:
    plan = plan_of(root)
    lines = [f"  {op.label}{'' if op.indexed else '  [stream]'}" for op in walk(root)]
    if plan.indexed:
        return "\n".join(["Indexed: any executor can compute any element.", *lines])
    lanes = "1 lane" if plan.lanes == 1 else f"{plan.lanes} lanes"
    if Layout(plan.lanes, plan.batches_per_step or 1).closing(plan):
        lanes += " and a closing lane"
    return "\n".join([f"A stream in {lanes}, because {plan.reason}.", *lines])


def _without_limit(op: Op) -> tuple[Op, int | None]:
    if isinstance(op, Take) and op.input.endless and not op.indexed:
        return op.input, op.n
    if isinstance(op, Unary) and op.one_to_one:
        upstream, limit = _without_limit(op.input)
        if limit is not None:
            return op.with_inputs([upstream]), limit
    return op, None


def _final_windows(op: Op) -> Windows | None:
    while isinstance(op, (*_KEEPS_BLOCKS, Repeat)):
        op = op.input
    return op.input if isinstance(op, Interleave) and isinstance(op.input, Windows) else None


def _with_holes(op: Op, block_length: int) -> Op:
    if isinstance(op, Interleave):
        return op.replace(pad_to=block_length)
    op = op.with_inputs([_with_holes(op.inputs[0], block_length)])
    return op.replace(holes=True) if isinstance(op, IgnoreErrors) else op


@dataclass(frozen=True, eq=False)
class _Copy(Unary):
    """The whole pipeline in every lane, each with other random choices."""

    name = "copy"
    positional = timed = False

    def open(self, context: Context) -> Node:
        source = context._replace(lane=0, lanes=1, salt=context.lane).open(self.input)
        return Slicing(source, count=0) if context.closing else source


class _Cutter:
    def __init__(self, root: Op, lanes: int) -> None:
        self._finite = not root.endless
        self._lanes = lanes
        self._handovers = itertools.count(1)

    def cut(self, op: Op, *, mixed: bool = False, repeated: bool = False) -> Op:
        """`mixed` under a weighted mix, and `repeated` under an endless repeat."""
        if op.indexed:
            return Share(op)
        self._check(op, repeated)
        if isinstance(op, Repeat) and op.count is None and _has_leftovers(op.input):
            return self.cut(_repeat_first(op, op.input), mixed=mixed, repeated=repeated)
        if mixed and isinstance(op, Interleave) and _only_per_record(op.input):
            pieces = size_of(op).pieces
            if pieces < self._lanes:
                return Split(op.with_inputs([self.cut(op.input)]), pieces)
        mixed = mixed or isinstance(op, Sample)
        repeated = repeated or (isinstance(op, Repeat) and op.count is None)
        op = op.with_inputs([self.cut(each, mixed=mixed, repeated=repeated) for each in op.inputs])
        if not self._finite or op.endless:
            return op
        if isinstance(op, Batch):
            return op.with_inputs([Blocks(op.input, op.n, handover=next(self._handovers))])
        return op.replace(handover=next(self._handovers)) if isinstance(op, HandingOver) else op

    def _check(self, op: Op, repeated: bool) -> None:
        if not op.inputs:
            raise _OneLaneError(
                f"{op.name} cannot be divided; Dataset.range(n).flat_map(fn) is the parallel form"
            )
        if not isinstance(op, _PER_LANE):
            raise _OneLaneError(
                f"{op.name} depends on the order of the whole stream; to get lanes back, apply it "
                "before the pipeline becomes a stream, or after distribute"
            )
        finite_input = not all(each.endless for each in op.inputs)
        if isinstance(op, Sample) and op.stop_on_empty_dataset and finite_input:
            raise _OneLaneError(
                f"{op.name} stops when one input ends; to get lanes back, leave out "
                "stop_on_empty_dataset or repeat the inputs"
            )
        groups = isinstance(op, Batch | Pack) or (isinstance(op, Windows) and not repeated)
        if groups and finite_input and not self._finite:
            raise _OneLaneError(
                f"{op.name} groups a finite part of an endless pipeline; to get lanes back, apply "
                "it after the op that makes the pipeline endless"
            )


def _only_per_record(op: Op) -> bool:
    streams = (each for each in walk(op) if not each.indexed)
    return not any(isinstance(each, Interleave | Batch | HandingOver) for each in streams)


def _has_leftovers(op: Op) -> bool:
    """Whether a repeat of `op` can move upstream of a `batch` or `pack` on a finite stream."""
    if op.indexed or op.endless or not isinstance(op, _ANY_GROUPING):
        return False
    return isinstance(op, Batch | Pack) or _has_leftovers(op.input)


def _repeat_first(repeat: Repeat, op: Op) -> Op:
    """Repeats before grouping, so one repetition's leftovers start the next one's first group."""
    if _has_leftovers(op):
        return op.with_inputs([_repeat_first(repeat, op.inputs[0])])
    return repeat.with_inputs([op])
