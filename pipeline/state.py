"""The saved state that users see: its keys, its version and the checks on loading it."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from feedline.pipeline.checks import MAX_POSITION
from feedline.pipeline.errors import StateError
from feedline.pipeline.op import Op, walk
from feedline.pipeline.signatures import difference

VERSION = 1
"""Covers the keys, what `detail` holds, and the order of elements that a position refers to."""

MAX_STATE_BYTES = 256 << 20

_TYPES = {
    "version": int,
    "pipeline": str,
    "epoch": int,
    "position": int,
    "finished": bool,
    "detail": str,
    "checksum": str,
}


@dataclass(frozen=True)
class State:
    epoch: int = 0
    position: int = 0
    finished: bool = False
    detail: str = ""
    """For a stream, JSON that says how it was cut and where replays can start."""
    inexact: str = ""
    """If not empty, why the user may not save this."""


def signature_of(root: Op) -> str:
    """One line for each op, with the settings that decide what stands at a position."""
    lines: list[str] = []
    line_of: dict[Op, int] = {}
    for op in walk(root.feed or root):
        if op.settings is not None:
            inputs = [line_of[upstream] for upstream in op.inputs]
            follows = inputs in ([], [len(lines) - 1])
            lines.append(op.signature if follows else f"{op.signature} of lines {inputs}")
        line_of[op] = len(lines) - 1 if op.settings is not None else line_of[op.inputs[0]]
    return "\n".join(lines)


def to_dict(state: State, signature: str) -> dict[str, Any]:
    if state.inexact:
        raise StateError(state.inexact)
    saved = {
        "version": VERSION,
        "pipeline": signature,
        "epoch": state.epoch,
        "position": state.position,
        "finished": state.finished,
        "detail": state.detail,
    }
    return {**saved, "checksum": _checksum(saved)}


def from_dict(saved: Any, signature: str) -> State:
    if not isinstance(saved, Mapping):
        raise StateError(f"A state is the dict from state_dict(), not {reprlib.repr(saved)}.")
    version = saved.get("version")
    if isinstance(version, int) and version > VERSION:
        raise StateError(
            f"The state has version {version}, and this Feedline reads up to {VERSION}. Upgrade it."
        )
    for key, kind in _TYPES.items():
        if not isinstance(saved.get(key), kind):
            found = reprlib.repr(saved[key]) if key in saved else "missing"
            raise StateError(f"The state is damaged, or not Feedline's: {key!r} is {found}.")
    if len(saved["detail"]) > MAX_STATE_BYTES:
        raise StateError(f"The state is over the limit of {MAX_STATE_BYTES >> 20} MB.")
    in_range = 0 <= saved["position"] <= MAX_POSITION and saved["epoch"] >= 0
    if saved["checksum"] != _checksum(saved) or not in_range:
        raise StateError("The state is damaged: it has changed since state_dict() returned it.")
    if saved["pipeline"] != signature:
        how = difference(saved["pipeline"], signature)
        raise StateError(f"The state is from another pipeline: {how}.")
    return State(saved["epoch"], saved["position"], saved["finished"], saved["detail"])


def _checksum(saved: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_64()
    for key in list(_TYPES)[:-1]:
        digest.update(f"{saved[key]}\0".encode(errors="replace"))
    return digest.hexdigest()
