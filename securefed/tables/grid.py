"""A file's cells as they were stored, and the limits on their number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from securefed.errors import InputError

MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
HEAD_ROWS = 200


@dataclass(frozen=True, repr=False)
class Grid:
    """The frame's index says where each row is, in `unit`s."""

    frame: pd.DataFrame
    unit: str = "row"
    lengths: Sequence[int] | None = None
    """How many cells each of the first rows had, if the header is still among them. The frame fills short rows up."""
    delimiter: str | None = None
    assumed_encoding: str | None = None
    value_labels: Mapping[str, Mapping[float, str]] = field(default_factory=dict)
    """By column, what a statistics package says that its codes mean."""
    warnings: Sequence[str] = ()


def check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"it has more than the limit of {MAX_COLUMNS:,} columns; export only those you need")
    if rows * columns > MAX_CELLS:
        raise InputError(f"it has more than the limit of {MAX_CELLS:,} cells; export fewer columns")
