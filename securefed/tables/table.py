"""A site's data, ready for analysis."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError, quoted
from securefed.names import key
from securefed.option_text import option
from securefed.tables.schema import Schema

Flags = NDArray[np.bool_]

FEW_ROWS = 10
"""In a table with fewer rows, a column that is mostly or wholly missing, or constant, is no sign of a mistake."""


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
    schema: Schema = field(default_factory=Schema)
    """What the columns that are no plain numbers are."""

    def column(self, name: str) -> NDArray[np.float64]:
        return self.values[:, self.columns.index(name)]

    def has_missing(self, name: str) -> bool:
        return name in self._columns_with_missing

    def has_levels(self, name: str) -> bool:
        """Say whether a column is a category or a flag, and no measurement."""
        if self.schema.of(name).kind != "number":
            return True
        column = self.column(name)
        return all(((part == 0) | (part == 1) | np.isnan(part)).all() for part in (column[:100], column))

    def is_complete(self, columns: Sequence[str]) -> Flags:
        """Mark the rows that have no gap in these columns."""
        complete = np.ones(len(self.values), bool)
        for name in filter(self.has_missing, columns):
            complete &= ~np.isnan(self.column(name))
        return complete

    def sorted(self) -> Table:
        """Return the same table with its rows and columns in an order that depends on their contents alone."""
        names = sorted(self.columns, key=key)
        values, hashes = np.empty(self.values.shape, order="F"), np.zeros(len(self.values), np.uint64)
        for column, name in zip(values.T, names, strict=True):
            np.add(self.column(name), 0.0, out=column)  # turns -0.0 into 0.0
            if self.has_missing(name):
                column[np.isnan(column)] = np.nan  # NaN has many spellings in bits
            hashes = pd.util.hash_array(hashes ^ column.view(np.uint64))
        order = np.argsort(hashes)
        for column in values.T:
            column[:] = column.take(order)
        return replace(self, columns=tuple(names), values=values)

    @cached_property
    def digest(self) -> bytes:
        """Of the values, in their present order."""
        return hashlib.sha256(np.asfortranarray(self.values).T.data if self.values.size else b"").digest()

    @cached_property
    def _columns_with_missing(self) -> frozenset[str]:
        return frozenset(name for name in self.columns if np.isnan(self.column(name)).any())

    def missing_value_warnings(self, columns: Sequence[str], max_dropped: float) -> list[str]:
        """Say what the rows with a gap in these columns cost, and what is odd about the rest. Raise if too many go."""
        warnings = self._dropped(columns, complete := self.is_complete(columns), max_dropped)
        for name in columns:
            column = self.column(name) if complete.all() else self.column(name)[complete]
            if len(column) >= FEW_ROWS and self.schema.of(name).kind == "number" and column.min() == column.max():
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
        return Table(tuple(columns), values, self.schema)

    def _dropped(self, columns: Sequence[str], complete: Flags, max_dropped: float) -> list[str]:
        if complete.all():
            return []
        gaps = {name: np.isnan(self.column(name)) for name in columns}
        worst_first = sorted((name for name in gaps if gaps[name].any()), key=lambda name: -gaps[name].sum())
        if (~complete).mean() > max_dropped and len(complete) >= FEW_ROWS:
            kept = np.zeros_like(complete)
            while (kept := kept | gaps[worst_first[-1]]).mean() <= max_dropped:
                worst_first.pop()
            raise IncompleteRowsError(worst_first, f"{complete.sum():,} of {len(complete):,}")
        return [
            f"{(~complete).sum():,} of {len(complete):,} rows were dropped for missing values in {quoted(worst_first)}"
        ]
