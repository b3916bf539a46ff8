"""Text and JSON Lines: one record on each line."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from feedline.pipeline.op import Json
from feedline.pipeline.readers.format import Blocks, Check, Piece
from feedline.pipeline.readers.lines import Lines, Run, Textual


@dataclass(frozen=True)
class Text(Textual):
    name = "from_text"

    keep_blank_lines: bool = False

    def blocks(self, piece: Piece, mark: Json, check: Check) -> Blocks:
        lines = Lines(self, piece, mark, check)
        for run in lines:
            kept = run.lines if self.keep_blank_lines else list(filter(str.strip, run.lines))
            records = None if run.problems else self._parse_all(kept)
            yield lines.mark(run), self._parse_each(lines, run) if records is None else records

    def _parse_all(self, lines: list[str]) -> list[Any] | None:
        """None if any line is bad."""
        return lines

    def _parse(self, line: str) -> Any:
        return line

    def _parse_each(self, lines: Lines, run: Run) -> list[Any]:
        records: list[Any] = []
        for number, line in enumerate(run.lines, run.number):
            if number in run.problems:
                records.append(lines.failure(number, run.problems[number]))
            elif self.keep_blank_lines or line.strip():
                try:
                    records.append(self._parse(line))
                except ValueError as error:
                    records.append(lines.failure(number, str(error)))
        return records


@dataclass(frozen=True)
class JsonLines(Text):
    name = "from_jsonl"

    def _parse_all(self, lines: list[str]) -> list[Any] | None:
        # Three times as fast as `json`, which has the last word on what this refuses, such as NaN.
        try:
            return list(map(msgspec.json.decode, lines))
        except (ValueError, RecursionError):
            return None

    def _parse(self, line: str) -> Any:
        try:
            return json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"invalid JSON at column {error.colno} ({error.msg}). Each line must hold one "
                "whole JSON value"
            ) from None
        except RecursionError:
            raise ValueError("the JSON value is nested too deeply") from None
