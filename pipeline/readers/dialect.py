"""The options of a CSV file, and how its lines divide into fields under them."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.pipeline import checks
from feedline.pipeline.readers.lines import Textual

DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Dialect(Textual):
    delimiter: str | None
    quotechar: str | None
    column_names: tuple[str, ...] | None
    skip_lines: int
    quoted_newlines: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "skip_lines", checks.integer("skip_lines", self.skip_lines))
        for name, value in ("delimiter", self.delimiter), ("quotechar", self.quotechar):
            single = isinstance(value, str) and len(value) == 1 and value.isascii()
            if value is not None and (not single or value in "\r\n"):
                raise ValueError(f"{name} must be one ASCII character or None, not {value!r}.")
        if self.quotechar and self.quotechar in (self.delimiter or DELIMITERS):
            raise ValueError(f"quotechar must not be a delimiter, as {self.quotechar!r} is.")

    def reader(self, lines: Sequence[str], delimiter: str) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quotechar else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=delimiter, quotechar=self.quotechar, quoting=quoting, strict=True
        )

    def rows(
        self, text: list[str], delimiter: str, last: bool
    ) -> Iterator[tuple[int, int, list[str] | str]]:
        """Ranges of lines, each with its fields or its problem. Unless `last`, more may follow.

        Where the quotes make no sense only the first line is given up, so an unclosed quote does
        not take the following records with it.
        """
        # The module's limit is global. It is only ever raised, and only for files that need it.
        if (size := sum(map(len, text))) > csv.field_size_limit():
            csv.field_size_limit(min(size, 2**31 - 1))
        start = 0
        while start < len(text):
            base, reader = start, self.reader(text[start:], delimiter)
            problem = ""
            try:
                for row in reader:
                    end = base + reader.line_num
                    if end > start + 1 and (problem := self._span_problem(text[start:end])):
                        break
                    yield start, end, row
                    start = end
            except csv.Error as error:
                taken = text[start : base + reader.line_num]
                unclosed = "end of data" in str(error)
                problem = self._span_problem(taken) if unclosed or len(taken) > 1 else ""
                if unclosed and not problem and not last:
                    return
                problem = problem or (
                    "a quoted field is not closed, or goes on after its closing quote. Double the "
                    "quotes within a field, or pass quotechar=None if quotes mean nothing here"
                )
            if problem:
                yield start, start + 1, problem
                start += 1

    def _span_problem(self, text: list[str]) -> str:
        if not self.quoted_newlines:
            return (
                "a quoted field does not end on its line, though quoted_newlines=False says all do"
            )
        return self.too_long if sum(map(len, text)) > self.max_record_bytes else ""
