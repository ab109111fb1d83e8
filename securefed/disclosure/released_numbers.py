"""The rule of released numbers: the totals must hold far fewer numbers than the tables do.

The attack. Each released number is an equation in the patients' values. The third cumulants of 20 columns are 1,540
equations, and 30 patients have only 600 values. With more equations than unknowns, a solver can recover every row.

The check. The released numbers must stay under `max_release_ratio` times rows × columns. A patient's several rows
count as one, since they may repeat the same values. The study's earlier fits count too, and so do its earlier questions
about other columns.

What it does not stop. Even a few equations give a row away if one person dominates them. The rules of rare values,
differences and extreme values cover that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.syntax import possible_columns
from securefed.tables.questions import with_filter
from securefed.tables.rows import Rows
from securefed.tables.tensor_cells import cells

KEPT_FROM_OPTIONAL_SUMS = 0.25
"""The share of a study's limit that optional sums may not use up, so that the study's later questions have room."""


class _Comparison(NamedTuple):
    """How many numbers would have been released, and from how many values in the tables."""

    numbers: int
    values: float
    source: str
    """Names those values in a message."""


class ReleasedNumbers(Rule):
    """Refuses a sum that would release too many numbers for the size of the data."""

    name = title = "released numbers"
    code = "too-much"
    is_always_enforced = True

    column_rows: list[int]
    """For each column, the patients at the sites that hold it."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        zeros, _ = coverage.denominators(cells(len(coverage.variables), 1))
        return {"rows": zeros}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        is_held = rows.denominators(cells(len(rows.coverage.variables), 1)) > 0
        return {"rows": is_held * rows.patient_count}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        _, group_of_column = coverage.denominators(cells(len(coverage.variables), 1))
        return cls(sums["rows"][group_of_column].astype(int).tolist())

    def objection(self, proposal: Proposal) -> InputError | None:
        limit = proposal.coverage.study.rules.max_release_ratio
        if limit is None or not proposal.numbers:
            return None
        for numbers, values, source in self._comparisons(proposal):
            if numbers >= limit * values:
                ratio_that_allows = math.floor(100 * numbers / max(values, 1) + 1) / 100
                return self.refusal(
                    f"{numbers:,} numbers would be released from {source}, and someone might solve so many equations "
                    "for the rows; use fewer columns or more rows, or allow it with "
                    + option("max_release_ratio", ratio_that_allows)
                )
        return None

    def _comparisons(self, proposal: Proposal) -> Iterator[_Comparison]:
        """Yield this sum by itself, then with the study's earlier analyses, and then with its earlier fits."""
        coverage, most, typical = proposal.coverage, max(self.column_rows), float(np.mean(self.column_rows))
        names = coverage.sources  # a term brings no further values
        yield _Comparison(proposal.numbers, typical * len(names), f"{most:,} patients' rows of {quoted(names)}")

        share_of_limit = 1 - KEPT_FROM_OPTIONAL_SUMS if proposal.is_optional else 1

        # Many questions about a few columns each must not add up to more than one question about them all may release.
        read = set(with_filter(coverage.variables, coverage.where))
        of_other_columns = {
            columns: numbers for columns, numbers in proposal.largest_releases.items() if set(columns) - read
        }
        for earlier, what in ((of_other_columns, "analyses"), (proposal.earlier_equations, "fits")):
            # Questions with this filter are equations in its rows alone. All questions are equations in all the rows.
            choices = [(earlier, 1.0)]
            if coverage.row_filter and proposal.flow:
                (entry,) = with_filter((), coverage.where)
                with_this_filter = {columns: numbers for columns, numbers in earlier.items() if entry in columns}
                choices = [
                    (with_this_filter, 1),
                    (earlier, proposal.flow.all_patients / proposal.flow.selected_patients),
                ]
            for released, factor in choices:
                if released:
                    width = len(_sources_among(coverage, set(names).union(*released)))
                    yield _Comparison(
                        proposal.numbers + sum(released.values()),
                        typical * factor * width * share_of_limit,
                        f"{most * factor:,.0f} patients' rows of {width} columns, with the study's earlier {what}",
                    )


def _sources_among(coverage: Coverage, entries: set[str]) -> set[str]:
    """Return the study's columns behind what a ledger lists as read: columns, derived columns and filters."""
    columns = coverage.study.holding
    sources = {entry for entry in entries if entry in columns}
    for entry in entries - sources:
        sources.update(name for name in possible_columns(entry) if name in columns)
    return sources
