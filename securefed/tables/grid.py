"""A file's cells as they were stored, and the limits on their number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from securefed.errors import InputError

MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
HEAD_ROWS = 200
"""How many of a file's first rows are searched for the header."""


class Percentage(float):
    """A workbook's number whose cell has a percent format. Its value is as stored: 0.45 for a cell that shows 45%."""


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
    warnings: Sequence[str] = ()


def check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"the table has more than the limit of {MAX_COLUMNS:,} columns; export only those you need")
    if rows * columns > MAX_CELLS:
        raise InputError(f"the table has more than the limit of {MAX_CELLS:,} cells; export fewer columns")
