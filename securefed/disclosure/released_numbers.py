"""The rule of released numbers: each is an equation in the rows, so they must be far fewer than the values.

The setting is `max_release_ratio`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows
from securefed.tables.tensor_cells import cells


class ReleasedNumbers(Rule):
    name = "released numbers"
    is_always_enforced = True

    column_rows: list[int]
    """By column, the rows in use at the sites that hold it."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        return {"rows": coverage.denominators(cells(len(coverage.variables), 1))[0]}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        return {"rows": rows.denominators(cells(len(rows.held), 1))}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        groups = coverage.denominators(cells(len(coverage.variables), 1))[1]
        return cls(sums["rows"][groups].astype(int).tolist())

    def objection(self, proposal: Proposal) -> InputError | None:
        limit = proposal.coverage.study.rules.max_release_ratio
        if limit is None or not proposal.numbers:
            return None
        for numbers, values, source in self._loads(proposal):
            if numbers >= limit * values:
                return InputError(
                    f"rule of released numbers: {numbers:,} would be released from {source}, enough to put the rows "
                    "at risk; use fewer columns or more rows, or allow it with "
                    + option("max_release_ratio", math.floor(100 * numbers / max(values, 1) + 1) / 100),
                    "too-much",
                )
        return None

    def _loads(self, proposal: Proposal) -> Iterator[tuple[int, float, str]]:
        """Yield how many numbers would have been released, from how many values, and what those values are."""
        names, rows = proposal.coverage.variables, f"{max(self.column_rows):,} rows"
        yield proposal.numbers, sum(self.column_rows), f"{rows} of {quoted(names)}"
        # Many questions about a few columns each must not add up to what one about them all may not release.
        others = {columns: size for columns, size in proposal.largest_releases.items() if set(columns) - set(names)}
        for earlier, what in ((others, "analyses"), (proposal.earlier_equations, "fits")):
            if earlier:
                width = len(set(names).union(*earlier))
                yield (
                    proposal.numbers + sum(earlier.values()),
                    float(np.mean(self.column_rows)) * width,
                    f"{rows} of {width} columns, with the study's earlier {what}",
                )
