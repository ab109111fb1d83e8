"""What a site sends for a private baseline table: by arm, each column's counts, or its clipped sum and squares."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from securefed.analysis.private_table import PrivateStatistic, sum_within_limit
from securefed.array_types import Flags
from securefed.methods.noisy.box import SLACK, UNIT, scaled, weighted
from securefed.tables.coverage import Coverage
from securefed.tables.questions import PRIVATE_BASELINE
from securefed.tables.rows import Rows, not_allowed

OF_A_NUMBER = np.sqrt([0.6, 0.35, 1, 0.05])
"""The factors for a number's four sums, where u is the value scaled to lie between −1 and 1: the sum of u, the sum of
2u² − 1, the count of missing values, and the count of clipped values. One row moves them by a length of at most 1."""


@dataclass(frozen=True)
class TallyWeights:
    """The factors for the arms' sizes and for each column's sums, chosen so that the whole sensitivity is 1.

    Every percentage and mean of an arm is divided by its size, so the sizes get a larger factor, and less noise.
    """

    columns: int

    @property
    def size(self) -> float:
        return self.column * math.sqrt(1 + self.columns / 4)

    @property
    def column(self) -> float:
        return SLACK / math.sqrt(1 + 1.25 * self.columns)


class PrivateTallies(PrivateStatistic):
    """Everything that a private baseline table needs, in one noisy sum."""

    name = PRIVATE_BASELINE
    keeps_incomplete_rows = True

    by: str | None = None

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "with noise, by arm: the people at each level and with each missing value, and each clipped number's "
            "sum and squares"
        )

    def label(self) -> str:
        label = "noisy counts, and noisy sums of clipped numbers and their squares"
        return f"{label}, by {self.by}" if self.by else label

    def columns(self) -> list[str]:
        return [self.by] if self.by else []

    def takes_partial_sites(self) -> bool:
        return True

    def listed(self, coverage: Coverage) -> list[str]:
        return [name for name in coverage.variables if name != self.by]

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        """The last of the sizes counts the rows in no arm. The last of a column's levels counts its missing values."""
        schema = coverage.schema
        if self.by is not None and (
            self.by not in coverage.variables or schema.of(self.by).bounds not in (None, (0, 1))
        ):
            raise not_allowed(f"arms need levels, but {self.by!r} is a number; group it, and declare its levels")
        arms = coverage.level_count(self.by) if self.by else 1
        widths = [
            len(OF_A_NUMBER) if schema.of(n).bounds else coverage.level_count(n) + 1 for n in self.listed(coverage)
        ]
        return {"sizes": np.zeros(arms + 1), "columns": [np.zeros((arms, width)) for width in widths]}

    def compute(self, rows: Rows) -> dict[str, Any]:
        return dict(sum_within_limit(rows, lambda marked: self._tallies(rows, marked)))

    def _tallies(self, rows: Rows, among: Flags) -> dict[str, Any]:
        count = int(among.sum())

        def read(name: str) -> Any:
            return rows[name][among] if name in rows.columns else np.full(count, np.nan)

        coverage, sums = rows.coverage, self.shape(rows.coverage)
        arm = read(self.by) if self.by else np.zeros(count)
        weights = TallyWeights(len(sums["columns"]))
        in_arms = [arm == level for level in range(len(sums["sizes"]) - 1)]
        sizes = [int(marked.sum()) for marked in in_arms]
        tally = [
            np.array([_tally(read(name)[marked], name, coverage, weights.column) for marked in in_arms])
            for name in self.listed(coverage)
        ]
        return {"sizes": weighted([*sizes, count - sum(sizes)], weights.size), "columns": tally}


def _tally(values: Any, name: str, coverage: Coverage, weight: float) -> Any:
    declared, present = coverage.schema.of(name), values[~np.isnan(values)]
    if declared.bounds is None:
        counts = [(present == level).sum() for level in range(coverage.level_count(name))]
        return weighted([*counts, len(values) - len(present)], weight)
    placed = scaled(present, declared)
    sums = [np.rint(own * UNIT).sum() for own in (placed, 2 * placed**2 - 1)]
    clipped = ((present < declared.bounds[0]) | (present > declared.bounds[1])).sum()
    return weighted([*sums, len(values) - len(present), clipped], weight * OF_A_NUMBER / [UNIT, UNIT, 1, 1])
