"""What a site sends for a private baseline table: by arm, each column's counts, or its clipped sum and squares."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from securefed.analysis.private_table import PrivateStatistic
from securefed.methods.noisy.box import SLACK, UNIT, scaled, weighted
from securefed.tables.coverage import Coverage
from securefed.tables.questions import PRIVATE_BASELINE
from securefed.tables.rows import Rows, not_allowed

OF_A_NUMBER = np.sqrt([0.6, 0.35, 1, 0.05])
"""Weights of the sums of u and of 2u² − 1, of the gaps, and of the clipped values. One row's have length 1 at most."""


@dataclass(frozen=True)
class TallyWeights:
    """Every count and mean of an arm rests on its size, which therefore gets a larger share of the sensitivity."""

    columns: int

    @property
    def size(self) -> float:
        return self.column * math.sqrt(1 + self.columns / 4)

    @property
    def column(self) -> float:
        return SLACK / math.sqrt(1 + 1.25 * self.columns)


class PrivateTallies(PrivateStatistic):
    name = PRIVATE_BASELINE
    keeps_incomplete_rows = True

    by: str | None = None

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "with noise, by arm: the people at each level and with each gap, and each clipped number's sum and squares"
        )

    def label(self) -> str:
        return "noisy counts, and noisy sums of clipped numbers and their squares" + f", by {self.by}" * bool(self.by)

    def columns(self) -> list[str]:
        return [self.by] if self.by else []

    def takes_partial_sites(self) -> bool:
        return True

    def listed(self, coverage: Coverage) -> list[str]:
        return [name for name in coverage.variables if name != self.by]

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        """The sizes end with the rows that are in no arm, and a column's levels with its gaps."""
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
        def read(name: str) -> Any:
            return rows[name] if name in rows.columns else np.full(len(rows), np.nan)

        coverage, sums = rows.coverage, self.shape(rows.coverage)
        arm, weights = read(self.by) if self.by else np.zeros(len(rows)), TallyWeights(len(sums["columns"]))
        in_arms = [arm == level for level in range(len(sums["sizes"]) - 1)]
        sizes = [int(marked.sum()) for marked in in_arms]
        tally = [
            np.array([_tally(read(name)[marked], name, coverage, weights.column) for marked in in_arms])
            for name in self.listed(coverage)
        ]
        return {"sizes": weighted([*sizes, len(rows) - sum(sizes)], weights.size), "columns": tally}


def _tally(values: Any, name: str, coverage: Coverage, weight: float) -> Any:
    declared, present = coverage.schema.of(name), values[~np.isnan(values)]
    if declared.bounds is None:
        counts = [(present == level).sum() for level in range(coverage.level_count(name))]
        return weighted([*counts, len(values) - len(present)], weight)
    placed = scaled(present, declared)
    sums = [np.rint(own * UNIT).sum() for own in (placed, 2 * placed**2 - 1)]
    clipped = ((present < declared.bounds[0]) | (present > declared.bounds[1])).sum()
    return weighted([*sums, len(values) - len(present), clipped], weight * OF_A_NUMBER / [UNIT, UNIT, 1, 1])
