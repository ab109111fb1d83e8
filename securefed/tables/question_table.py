"""A site's table as one question sees it: with the columns that its terms derive, and the rows of its filter."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.syntax import LARGEST_NUMBER
from securefed.tables.table import Table


@dataclass(frozen=True, eq=False)
class QuestionTable:
    """The table keeps all its rows in their order. A row that the filter does not select has only missing values."""

    table: Table
    is_selected: Flags
    is_excluded: Flags
    """Marks the rows that fail the filter. A row that lacks a value for it is neither selected nor excluded."""
    undefined: tuple[str, ...] = ()
    """The derived columns that have no value for some selected row, as the logarithm of 0 has none."""

    @classmethod
    def of(cls, table: Table, coverage: Coverage, site: str) -> QuestionTable:
        held = coverage.held_by(site)
        truth: Matrix = np.ones(len(table.values))
        if not (held and coverage.has_expressions):
            return cls(table, truth == 1, truth == 0)
        if coverage.row_filter:
            truth = coverage.row_filter.truth(table.column)

        values, undefined = np.empty((len(truth), len(held)), order="F"), []
        for column, name in zip(values.T, held, strict=True):
            if name in coverage.derived:
                column[:] = coverage.derived[name].values(table.column)
                has_no_value = ~(np.abs(column) <= LARGEST_NUMBER)
                if (has_no_value & (truth == 1) & table.is_complete(coverage.sources_of(name))).any():
                    undefined.append(name)
                column[has_no_value] = np.nan
            else:
                column[:] = table.column(name)
        values[truth != 1] = np.nan
        seen = replace(table, columns=held, values=values, schema=coverage.schema)
        return cls(seen, truth == 1, truth == 0, tuple(undefined))
