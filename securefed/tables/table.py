"""A site's data, ready for analysis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from securefed.advice import option
from securefed.errors import InputError, quoted
from securefed.federation.schema import Schema
from securefed.names import key
from securefed.tables.traits import Traits

Flags = NDArray[np.bool_]


class IncompleteRowsError(InputError):
    """Gaps would cost more of a table's rows than `max_dropped` allows."""

    def __init__(self, columns: Iterable[str], counts: str) -> None:
        """Take the columns that are responsible, and the complete rows that are left, such as "3 of 90"."""
        self.columns, self.counts = list({key(name): name for name in columns}.values()), counts
        super().__init__(
            f"missing values in {quoted(self.columns)} leave few or almost no complete rows ({counts}). Leave those "
            "columns out with "
            + option("exclude")
            + ", choose others with "
            + option("columns")
            + ", or accept the loss with "
            + option("max_dropped", 1)
        )

    def __reduce__(self) -> tuple[type, tuple[list[str], str]]:
        return IncompleteRowsError, (self.columns, self.counts)


@dataclass(frozen=True, eq=False)
class Table:
    """Numbers, with NaN for each gap and a position for each level."""

    columns: tuple[str, ...]
    values: NDArray[np.float64] = field(repr=False)
    traits: Traits | None = None
    """Only a site with a ledger needs them."""
    schema: Schema = field(default_factory=Schema)
    """What the columns that are no plain numbers are."""

    def column(self, name: str) -> NDArray[np.float64]:
        return self.values[:, self.columns.index(name)]

    def is_complete(self, columns: Sequence[str]) -> Flags:
        """Mark the rows that have no gap in these columns."""
        complete = np.ones(len(self.values), bool)
        for name in columns:
            complete &= ~np.isnan(self.column(name))
        return complete

    def gap_warnings(self, columns: Sequence[str], max_dropped: float) -> list[str]:
        """Say what the rows with a gap in these columns cost, and what is odd about the rest. Raise if too many go."""
        warnings = self._dropped(columns, complete := self.is_complete(columns), max_dropped)
        for name in columns:
            column = self.column(name) if complete.all() else self.column(name)[complete]
            if len(column) > 1 and self.schema.of(name).kind == "number" and column.min() == column.max():
                warnings.append(
                    f"{name!r} is {column[0]:g} throughout; if that is a code for a missing value, declare it with "
                    + option("missing")
                )
        return warnings

    def select(self, columns: Sequence[str], rows: Flags | None = None) -> Table:
        rows = np.ones(len(self.values), bool) if rows is None else rows
        if tuple(columns) == self.columns and rows.all():
            return self
        # Column by column, so that no further copy of the table is made.
        values = np.empty((int(rows.sum()), len(columns)), order="F")
        for column, name in zip(values.T, columns, strict=True):
            column[:] = self.column(name)[rows]
        return Table(tuple(columns), values)

    def _dropped(self, columns: Sequence[str], complete: Flags, max_dropped: float) -> list[str]:
        if complete.all():
            return []
        gaps = {name: np.isnan(self.column(name)) for name in columns}
        worst_first = sorted((name for name in gaps if gaps[name].any()), key=lambda name: -gaps[name].sum())
        if (~complete).mean() > max_dropped:
            kept = np.zeros_like(complete)
            while (kept := kept | gaps[worst_first[-1]]).mean() <= max_dropped:
                worst_first.pop()
            raise IncompleteRowsError(worst_first, f"{complete.sum():,} of {len(complete):,}")
        return [
            f"{(~complete).sum():,} of {len(complete):,} rows were dropped for missing values in {quoted(worst_first)}"
        ]
