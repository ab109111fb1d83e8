"""A site's table once it has been read: one matrix of numbers, ready for analysis."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.array_types import Flags, Indices
from securefed.errors import InputError, quoted
from securefed.forking import cached_property
from securefed.names import key
from securefed.option_text import option
from securefed.tables.grouping import Patients
from securefed.tables.schema import Schema

FEW_ROWS = 10
"""In a table with fewer rows, a column that is mostly or wholly missing, or constant, is no sign of a mistake."""


class IncompleteRowsError(InputError):
    """Missing values would cost more of a table's rows than `max_dropped` allows."""

    def __init__(self, columns: Iterable[str], counts: str) -> None:
        """Take the columns that are responsible, and the complete rows that are left, such as "3 of 90"."""
        self.columns = list({key(name): name for name in columns}.values())
        self.counts = counts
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
    """A site's data as numbers. A missing value is NaN, and a level is its position among the column's levels."""

    columns: tuple[str, ...]
    values: NDArray[np.float64] = field(repr=False)
    schema: Schema = field(default_factory=Schema)
    """Says which columns are binary or categories, and gives their levels."""
    identifier: str | None = None
    """The name of the file's column that identifies the patients, if it has one."""
    patient_labels: Indices | None = field(default=None, repr=False)
    """For each row, a number that only the same patient's rows share. None stands for one row for each patient."""
    link_keys: NDArray[np.object_] | None = field(default=None, repr=False)
    """If the table is to be linked: each row's identifier, as every site spells it. See `link_keys.py`."""

    @cached_property
    def patients(self) -> Patients:
        return Patients(len(self.values), self.patient_labels)

    def column(self, name: str) -> NDArray[np.float64]:
        return self.values[:, self.columns.index(name)]

    def distinct_values(self, name: str) -> NDArray[np.float64]:
        """Return a column's values from low to high, each once, without the missing value."""
        if name not in self._distinct_values:
            values = np.unique(self.column(name))
            self._distinct_values[name] = values[~np.isnan(values)]
        return self._distinct_values[name]

    def has_missing(self, name: str) -> bool:
        return name in self._columns_with_missing

    def has_levels(self, name: str) -> bool:
        """Say whether a column is a category or a flag, as opposed to a measurement."""
        if name not in self._has_levels:
            self._has_levels[name] = self.schema.of(name).kind != "number" or is_zero_or_one(self.column(name))
        return self._has_levels[name]

    def is_complete(self, columns: Sequence[str]) -> Flags:
        """Mark the rows that have no missing value in these columns."""
        complete = np.ones(len(self.values), bool)
        for name in filter(self.has_missing, columns):
            complete &= ~np.isnan(self.column(name))
        return complete

    def varies_within_patients(self, name: str) -> bool:
        """Say whether two rows of some patient have different values in a column. A missing value does not count."""
        values = self.column(name)
        return bool((self.patients.reduce(np.fmin, values) < self.patients.reduce(np.fmax, values)).any())

    @cached_property
    def filled_within_patients(self) -> Table:
        """The same table, with each missing value filled in from the patient's other rows if they have a value."""
        if not self.patients.has_repeats:
            return self
        known = self.patients.spread(self.patients.reduce(np.fmax, self.values))
        return replace(self, values=np.asfortranarray(np.where(np.isnan(self.values), known, self.values)))

    def sorted(self) -> Table:
        """Return the same table with its rows and columns in an order that depends on their contents alone."""
        names = sorted(self.columns, key=key)
        values = np.empty(self.values.shape, order="F")
        hashes = np.zeros(len(self.values), np.uint64)
        for column, name in zip(values.T, names, strict=True):
            np.add(self.column(name), 0.0, out=column)  # turns -0.0 into 0.0
            if self.has_missing(name):
                column[np.isnan(column)] = np.nan  # NaN has many bit patterns, which would hash differently
            hashes = pd.util.hash_array(hashes ^ column.view(np.uint64))
        patients, labels = self.patients, None
        if patients.has_repeats:
            # Each patient's rows stay together. Two patients with equal rows can come in either order.
            order = np.lexsort((hashes, patients.of_row, patients.spread(patients.sum(hashes))))
            labels = patients.among(order).of_row
        else:
            order = np.argsort(hashes)
        for column in values.T:
            column[:] = column.take(order)
        return replace(self, columns=tuple(names), values=values, patient_labels=labels)

    @cached_property
    def digest(self) -> bytes:
        """A hash of the values and of whose they are. It depends on the order of the rows, so call `sorted` first."""
        digest = hashlib.sha256(np.asfortranarray(self.values).T.data if self.values.size else b"")
        if self.patients.has_repeats:
            digest.update(self.patients.sizes.astype("<i8").data)
        return digest.digest()

    @cached_property
    def _distinct_values(self) -> dict[str, NDArray[np.float64]]:
        return {}

    @cached_property
    def _has_levels(self) -> dict[str, bool]:
        return {}

    @cached_property
    def _columns_with_missing(self) -> frozenset[str]:
        return frozenset(name for name in self.columns if np.isnan(self.column(name)).any())

    def missing_value_warnings(
        self, columns: Sequence[str], max_dropped: float, among: Flags | None = None
    ) -> list[str]:
        """Say how many rows are dropped for missing values in these columns, and which numbers are then constant.

        Args:
            among: Warn only of these rows, and raise only if they too lose too many.

        Raises:
            IncompleteRowsError: If more than the share `max_dropped` of the rows would be dropped.
        """
        if among is not None and not among.all():
            if (~self.is_complete(columns)).mean() <= max_dropped:
                max_dropped = 1  # a few selected rows may lack many values by chance
            return self.select(columns, among).missing_value_warnings(columns, max_dropped)
        complete = self.is_complete(columns)
        warnings = self._dropped_rows_warnings(columns, complete, max_dropped)
        patients, rows = self.patients.count(complete), int(complete.sum())
        if patients < rows:
            warnings.append(
                f"{self.identifier!r} shows that {rows:,} rows are of {patients:,} patients; if that is the wrong "
                "column, name the right one with " + option("patient")
            )
        for name in columns:
            column = self.column(name) if complete.all() else self.column(name)[complete]
            if len(column) >= FEW_ROWS and self.schema.of(name).kind == "number" and column.min() == column.max():
                warnings.append(
                    f"{name!r} is {column[0]:g} throughout; if that is a code for a missing value, declare it with "
                    + option("missing")
                )
        return warnings

    def select(self, columns: Sequence[str], rows: Flags | None = None) -> Table:
        """Return a table of only these columns, and of only the marked rows if `rows` is given."""
        rows = np.ones(len(self.values), bool) if rows is None else rows
        if tuple(columns) == self.columns and rows.all():
            return self
        # Column by column, so that no further copy of the table is made.
        values = np.empty((int(rows.sum()), len(columns)), order="F")
        for column, name in zip(values.T, columns, strict=True):
            column[:] = self.column(name)[rows]
        labels = self.patients.of_row[rows] if self.patients.has_repeats else None
        link_keys = None if self.link_keys is None else self.link_keys[rows]
        return replace(self, columns=tuple(columns), values=values, patient_labels=labels, link_keys=link_keys)

    def _dropped_rows_warnings(self, columns: Sequence[str], complete: Flags, max_dropped: float) -> list[str]:
        if complete.all():
            return []
        missing = {name: np.isnan(self.column(name)) for name in columns if self.has_missing(name)}
        worst_first = sorted(missing, key=lambda name: -missing[name].sum())
        if (~complete).mean() > max_dropped and len(complete) >= FEW_ROWS:
            # Blame only the worst columns: excuse the best ones for as long as they alone would drop few enough rows.
            dropped_by_best = missing[worst_first[-1]]
            while dropped_by_best.mean() <= max_dropped:
                worst_first.pop()
                dropped_by_best = dropped_by_best | missing[worst_first[-1]]
            raise IncompleteRowsError(worst_first, f"{complete.sum():,} of {len(complete):,}")
        return [
            f"{(~complete).sum():,} of {len(complete):,} rows were dropped for missing values in {quoted(worst_first)}"
        ]


def is_zero_or_one(values: NDArray[np.float64]) -> bool:
    """Say whether every value is 0, 1 or missing. The first few values rule most columns out without a full pass."""
    return all(((some == 0) | (some == 1) | np.isnan(some)).all() for some in (values[:100], values))
