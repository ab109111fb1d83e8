"""A file's cells as they were stored, and the limits on their number and size."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from securefed.errors import InputError
from securefed.files import MAX_FILE_BYTES

MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
MAX_PADDING = 2_000_000
"""By how many the cells of a table may outnumber the bytes in which its file stores them."""
HEAD_ROWS = 200
"""How many of a file's first rows are searched for the header."""


class Percentage(float):
    """A workbook's number whose cell has a percent format. Its value is as stored: 0.45 for a cell that shows 45%."""


class Merge(NamedTuple):
    """A sheet's merged cells, including the last row and column. Rows count from 1 as on the sheet, columns from 0."""

    top: int
    left: int
    bottom: int
    right: int

    def __str__(self) -> str:
        return f"{cell_name(self.top, self.left)}:{cell_name(self.bottom, self.right)}"


@dataclass(frozen=True, repr=False)
class Grid:
    """A file's cells before any is interpreted. The frame's index gives each row's place in the file."""

    frame: pd.DataFrame
    unit: str = "row"
    """What messages call a row: a "line" in a text file, or else a "row"."""
    lengths: Sequence[int] | None = None
    """How many cells each of the first rows had before the frame padded them. None if the header is already known."""
    delimiter: str | None = None
    assumed_encoding: str | None = None
    """The text's encoding, if that was only a guess."""
    value_labels: Mapping[str, Mapping[float, str]] = field(default_factory=dict)
    """For each column of a Stata, SPSS or SAS file, what its codes mean, such as {1: "male", 2: "female"}."""
    nominal: Collection[str] = ()
    """The columns that an SPSS file marks as having no order."""
    warnings: Sequence[str] = ()
    merges: Sequence[Merge] = ()


def cell_name(row: int, column: int) -> str:
    """Name a cell as a spreadsheet does: row 5 of column 0 is A5."""
    letters = ""
    while column >= 0:
        letters = chr(ord("A") + column % 26) + letters
        column = column // 26 - 1
    return f"{letters}{row}"


def check_size(rows: int, columns: int, most_cells: int | None = None) -> None:
    most_cells = most_cells or MAX_CELLS
    if columns > MAX_COLUMNS:
        raise InputError(f"the table has more than the limit of {MAX_COLUMNS:,} columns; export only those you need")
    if rows * columns > most_cells:
        raise InputError(f"the table has more than the limit of {most_cells:,} cells; export fewer rows or columns")


def check_unpacked(size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"the file unpacks to more than the limit of {limit >> 20:,} MiB; export fewer rows or columns"
        )


def check_padding(cells: int, size: int) -> None:
    """Refuse a table that is far larger than the `size` in bytes of what its file holds."""
    if cells > size + MAX_PADDING:
        raise InputError(
            f"the table has more than the limit of {MAX_PADDING:,} cells that are only blank padding or repeats; "
            "delete the blank lines, and anything that stands outside the table"
        )
