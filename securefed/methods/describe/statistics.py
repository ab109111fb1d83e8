"""What a site sends for a baseline table: first counts, then the sums of those cells that hold enough people."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from securefed.analysis.arrays import Flags
from securefed.analysis.counts import count_differing
from securefed.analysis.coverage import Coverage
from securefed.analysis.rows import Rows, not_allowed
from securefed.analysis.statistic import Statistic
from securefed.encoding import Encoding


class _Baseline(Statistic):
    keeps_gaps = True

    by: str | None

    def columns(self) -> list[str]:
        return [self.by] if self.by else []

    def takes_partial_sites(self) -> bool:
        return True

    def arms(self, coverage: Coverage) -> int:
        return coverage.level_count(self.by) if self.by else 1

    def _in_arms(self, rows: Rows) -> list[Flags]:
        return [rows.among(self.columns(), [arm] * bool(self.by)) for arm in range(self.arms(rows.coverage))]


class BaselineCounts(_Baseline):
    name = "baseline counts"
    encoding = Encoding(2.0**40, 1)
    is_screening = True

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a baseline table, by arm: the people at each level and with each gap, and the sites that have any. The "
            "coordinator sees small counts too, and hides them from the table"
        )

    def label(self) -> str:
        return "counts of each level and gap" + f", by {self.by}" * bool(self.by)

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        arms = self.arms(coverage)
        columns = [
            {"levels": np.zeros((arms, coverage.level_count(name))), "not binary": 0}
            | dict.fromkeys(("present", "missing", "differing", "sites"), np.zeros(arms))
            for name in coverage.variables
        ]
        return {"rows": np.zeros(arms), "columns": columns, **dict.fromkeys(("dropped", "withheld", "sitting out"), 0)}

    def sitting_out(self, coverage: Coverage) -> dict[str, Any]:
        return self.shape(coverage) | {"sitting out": 1}

    def compute(self, rows: Rows) -> dict[str, Any]:
        arms, least = self._in_arms(rows), max(rows.coverage.study.rules.min_differing, 1)
        columns, withheld = self.shape(rows.coverage)["columns"], rows.withheld
        for name, counts in zip(rows.coverage.variables, columns, strict=True):
            values = rows[name] if name in rows.columns else np.full(len(rows), np.nan)
            usable = rows.usable.get(name, np.zeros(len(rows), bool))
            cells = [values[usable & arm] for arm in arms]
            levels = np.array([[(cell == level).sum() for level in range(counts["levels"].shape[1])] for cell in cells])
            has_levels = np.isin(values[usable], range(levels.shape[1])).all()
            counts |= {
                "levels": levels * has_levels,
                "not binary": not has_levels,
                "present": np.array([len(cell) for cell in cells]),
                "missing": np.array([np.isnan(values[arm]).sum() for arm in arms]),
                "differing": np.array([count_differing(cell, least) if len(cell) else 0 for cell in cells]),
                "sites": np.array([len(cell) > 0 for cell in cells]),
            }
            withheld = max(withheld, rows.withheld + int((~np.isnan(values) & ~usable).sum()))
        flow = {"dropped": rows.dropped, "withheld": -(-withheld // least) * least, "sitting out": 0}
        return {"rows": np.array([arm.sum() for arm in arms]), "columns": columns, **flow}


class BaselineMeans(_Baseline):
    name = "baseline means"
    # Wide enough for the squares of values from 1e-30 to 1e30, since no scale is known.
    encoding = Encoding(2.0**240, 2.0**-260)

    wanted: list[tuple[str, list[int]]]
    """Each column, with the arms whose rows are summed together."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a baseline table, by arm: the sum of each number and of its square, where at least "
            f"{coverage.study.rules.min_differing} people differ in it"
        )

    def label(self) -> str:
        return "sums of numbers and their squares" + f", by {self.by}" * bool(self.by)

    def shape(self, coverage: Coverage) -> Any:
        if any(
            name not in coverage.variables or not set(arms) <= set(range(self.arms(coverage)))
            for name, arms in self.wanted
        ):
            raise not_allowed("it names an unknown column or arm")
        return np.zeros((len(self.wanted), 2))

    def compute(self, rows: Rows) -> Any:
        sums, in_arms = self.shape(rows.coverage).astype(object), self._in_arms(rows)
        for own, (name, arms) in zip(sums, self.wanted, strict=True):
            if name in rows.columns and len(
                cell := rows[name][rows.usable[name] & np.any([in_arms[arm] for arm in arms], axis=0)]
            ):
                # As fractions, so that a large offset cancels exactly at the coordinator.
                shifted = cell - cell[0]
                mean = Fraction(cell[0]) + Fraction(shifted.mean())
                own[:] = len(cell) * mean, Fraction(len(cell) * shifted.var()) + len(cell) * mean**2
        return sums
