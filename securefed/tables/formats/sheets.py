"""What the readers of .xlsx, .xls and .ods files have in common."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from securefed.tables.formats.grid import Merge

MAX_SHEET_CELLS = 100_000_000

HIDDEN_ROWS = "has hidden or filtered rows, which were read like the others; delete them if they should not count"
ERRORS = "has errors such as #DIV/0!, which count as missing"
UNSAVED_FORMULAS = "has formulas with no saved value, which count as missing; open the workbook and save it again"
IMPOSSIBLE_TIMES = "has impossible dates or durations, which count as missing"

NumberedRow = tuple[int, list[Any]]
"""A row's number on the sheet, and its cells from column A on, with "" for an empty one."""

_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]', re.IGNORECASE)
"""The parts of a number format that only decorate the number, such as "mg", \\% and [Red]."""


@dataclass
class Sheet:
    """One sheet, whose rows are read only when they are asked for. After the last, the other fields are complete."""

    name: str
    rows: Iterator[NumberedRow] = field(default_factory=lambda: iter(()))
    """The rows in order. Empty ones may be missing."""
    merges: list[Merge] = field(default_factory=list)
    problems: set[str] = field(default_factory=set)
    width: int = 0
    """How many columns the sheet is so far known to have. A reader that knows it early spares reading all the rows."""
    widest_row: int = 0


def is_percent_format(code: str) -> bool:
    """Say whether one of Excel's number formats shows 0.45 as 45%."""
    return "%" in _LITERALS.sub("", code)


def is_time_format(code: str) -> bool:
    """Say whether one of Excel's number formats shows a date, a time of day or a duration."""
    return bool(re.search("(?i)[dmyhs]", _LITERALS.sub("", code)))


def is_duration_format(code: str) -> bool:
    """Say whether one of Excel's number formats shows elapsed time, as [h]:mm does."""
    return "[" in _LITERALS.sub("", code)
