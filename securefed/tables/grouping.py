"""Which rows belong to the same patient.

A table may have several rows for one patient, such as one for each visit. Those rows are not independent, and they all
describe one person. So standard errors add up each patient's rows first, and the disclosure rules count patients.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.array_types import Flags, Indices, Matrix
from securefed.forking import cached_property


class Patients:
    """Groups rows by patient. `len` gives the number of patients.

    Patients are numbered from 0, in the order of their first rows. If every row is another patient's, nothing is
    stored and the methods return their arguments as they are.

    Args:
        labels: For each row, a number that only the same patient's rows share. None if no patient has two rows.
    """

    def __init__(self, rows: int, labels: NDArray[Any] | None = None) -> None:
        self.rows = self._count = rows
        self._of_row: Indices | None = None
        if labels is not None:
            of_row, distinct = pd.factorize(labels)
            if len(distinct) < rows:
                self._of_row, self._count = of_row, len(distinct)

    def __len__(self) -> int:
        return self._count

    @property
    def has_repeats(self) -> bool:
        """Whether some patient has more than one row."""
        return self._of_row is not None

    @property
    def of_row(self) -> Indices:
        """The number of each row's patient."""
        return np.arange(self.rows) if self._of_row is None else self._of_row

    @cached_property
    def sizes(self) -> Indices:
        """How many rows each patient has."""
        return np.bincount(self.of_row)

    def among(self, rows: Flags | Indices | slice) -> Patients:
        """Return the patients of only these rows."""
        if isinstance(rows, slice) and rows == slice(None):
            return self
        labels = self.of_row[rows]
        return Patients(len(labels), labels if self.has_repeats else None)

    def count(self, marked: Flags) -> int:
        """Count the patients who have at least one marked row."""
        if self._of_row is None:
            return int(np.count_nonzero(marked))
        return int(np.count_nonzero(np.bincount(self._of_row[marked])))

    def sum(self, per_row: NDArray[Any]) -> NDArray[Any]:
        """Add up each patient's entries along the first axis. Flags add up to "any", and unsigned hashes wrap round."""
        return self.reduce(np.add, per_row)

    def reduce(self, operation: np.ufunc, per_row: NDArray[Any]) -> NDArray[Any]:
        """Combine each patient's entries along the first axis, with an operation such as `np.fmax`."""
        if self._of_row is None:
            return per_row
        return operation.reduceat(per_row[self._order], self._starts, axis=0, dtype=per_row.dtype)

    def first(self, per_row: NDArray[Any]) -> NDArray[Any]:
        """Pick the entry of each patient's first row."""
        return per_row if self._of_row is None else per_row[self._order[self._starts]]

    def spread(self, per_patient: NDArray[Any]) -> NDArray[Any]:
        """Give each row its patient's entry."""
        return per_patient if self._of_row is None else per_patient[self._of_row]

    def have_several_spells(self, start: Matrix, stop: Matrix, is_event: Flags) -> bool:
        """Say whether some patient is at risk twice: in two rows at the same time, or again after an event."""
        order = np.lexsort((start, self.of_row))
        earlier, later = order[:-1], order[1:]
        is_same_patient = self.of_row[earlier] == self.of_row[later]
        return bool((is_same_patient & (is_event[earlier] | (start[later] < stop[earlier]))).any())

    def rows_of(self, patient: int) -> Indices:
        """List the positions of one patient's rows."""
        if self._of_row is None:
            return np.array([patient])
        start = self._starts[patient]
        return self._order[start : start + self.sizes[patient]]

    @cached_property
    def _order(self) -> Indices:
        """The rows' positions, sorted by patient."""
        return np.argsort(self.of_row, kind="stable")

    @cached_property
    def _starts(self) -> Indices:
        """Where each patient's rows start in `_order`."""
        return np.cumsum(self.sizes) - self.sizes
