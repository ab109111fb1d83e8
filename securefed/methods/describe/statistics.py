"""What a site sends for a baseline table: the arms' sizes, their counts, and the sums of cells with enough people."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import msgspec
import numpy as np

from securefed.analysis.extremes import dominates_part
from securefed.analysis.statistic import Statistic
from securefed.analysis.subgroups import count_differing
from securefed.arrays import Flags
from securefed.encoding import Encoding
from securefed.errors import InputError
from securefed.federation.messages import REFUSALS
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows, not_allowed


class Support(msgspec.Struct, array_like=True):
    """The people and sites behind a cell, by the last sum. The coordinator passes them on for each site to check."""

    people: int
    sites: int

    def is_enough(self, coverage: Coverage) -> bool:
        return self.people >= coverage.study.rules.min_differing and self.sites >= coverage.fewest_sites


class _Baseline(Statistic):
    keeps_gaps = True

    by: str | None

    def columns(self) -> list[str]:
        return [self.by] if self.by else []

    def takes_partial_sites(self) -> bool:
        return True

    def arms(self, coverage: Coverage) -> int:
        return coverage.level_count(self.by) if self.by else 1

    def _in_arms(self, rows: Rows, supports: list[Support]) -> list[Flags]:
        if not all(support.is_enough(rows.coverage) for support in supports):
            raise InputError(REFUSALS["rare-values"], "rare-values")
        return [rows.among(self.columns(), [arm] * bool(self.by)) for arm in range(self.arms(rows.coverage))]


class BaselineCounts(_Baseline):
    """Asked twice. The arms' sizes come first, since the counts of a tiny arm would be its people's rows."""

    name = "baseline counts"
    encoding = Encoding(2.0**40, 1)
    is_screening = True

    supports: list[Support | None] | None = None
    """Of each arm, or None for one that is empty."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a baseline table, the size of each arm; then by arm the people at each level and with each gap, and "
            "the sites that have any. The coordinator sees small counts too, and hides them from the table"
        )

    def label(self) -> str:
        what = "the number of rows" if self.supports is None else "counts of each level and gap"
        return what + f", by {self.by}" * bool(self.by)

    def shape(self, coverage: Coverage) -> Any:
        arms = np.zeros(self.arms(coverage))
        if self.supports is None:
            return {"rows": arms, "sites": arms, **dict.fromkeys(("no arm", "dropped", "withheld", "sitting out"), 0)}
        if len(self.supports) != len(arms):
            raise not_allowed("it does not give each arm's size")
        return [
            {"levels": np.zeros((len(arms), levels)), "level sites": np.zeros(levels), "not binary": 0}
            | dict.fromkeys(("present", "missing", "differing", "varying", "dominated"), arms)
            for levels in map(coverage.level_count, coverage.variables)
        ]

    def sitting_out(self, coverage: Coverage) -> Any:
        return self.shape(coverage) | {"sitting out": 1} if self.supports is None else self.shape(coverage)

    def compute(self, rows: Rows) -> Any:
        arms = self._in_arms(rows, list(filter(None, self.supports or ())))
        least = max(rows.coverage.study.rules.min_differing, 1)
        if self.supports is not None:
            arms = [arm & bool(support) for arm, support in zip(arms, self.supports, strict=True)]
            return [_count(rows, name, arms, least) for name in rows.coverage.variables]
        sizes = np.array([arm.sum() for arm in arms])
        withheld = rows.withheld + max(
            int((~np.isnan(rows[name]) & ~usable).sum()) for name, usable in rows.usable.items()
        )
        flow = {"dropped": rows.dropped, "withheld": -(-withheld // least) * least, "sitting out": 0}
        return {"rows": sizes, "sites": sizes > 0, "no arm": sizes.sum() < len(rows), **flow}


class BaselineMeans(_Baseline):
    name = "baseline means"
    # Wide enough for the squares of values from 1e-30 to 1e30, since no scale is known.
    encoding = Encoding(2.0**240, 2.0**-260)

    wanted: list[tuple[str, list[int], Support]]
    """Each column, the arms whose rows are summed together, and the people who differ in it there."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a baseline table, by arm: the sum of each number and of its square, where at least "
            f"{coverage.study.rules.min_differing} people differ in it and no one is extreme"
        )

    def label(self) -> str:
        return "sums of numbers and their squares" + f", by {self.by}" * bool(self.by)

    def shape(self, coverage: Coverage) -> Any:
        for name, arms, _ in self.wanted:
            if name not in coverage.variables or not (arms and set(arms) <= set(range(self.arms(coverage)))):
                raise not_allowed("it names an unknown column or arm")
        return np.zeros((len(self.wanted), 2))

    def compute(self, rows: Rows) -> Any:
        sums = self.shape(rows.coverage).astype(object)
        in_arms = self._in_arms(rows, [support for _, _, support in self.wanted])
        for own, (name, arms, _) in zip(sums, self.wanted, strict=True):
            marked = np.any([in_arms[arm] for arm in arms], axis=0) & rows.usable.get(name, False)
            if not marked.any():
                continue
            # One value that is far out in a single arm would tell which arm its patient is in.
            if len(arms) < self.arms(rows.coverage) and dominates_part(rows, name, marked):
                raise InputError(REFUSALS["extreme-value"], "extreme-value")
            # As fractions, so that a large offset cancels exactly at the coordinator.
            shifted = (cell := rows[name][marked]) - cell[0]
            mean = Fraction(cell[0]) + Fraction(shifted.mean())
            own[:] = len(cell) * mean, Fraction(len(cell) * shifted.var()) + len(cell) * mean**2
        return sums


def _count(rows: Rows, name: str, arms: list[Flags], least: int) -> dict[str, Any]:
    values = rows[name] if name in rows.columns else np.full(len(rows), np.nan)
    usable, levels = rows.usable.get(name, np.zeros(len(rows), bool)), range(rows.coverage.level_count(name))
    cells, has_levels = [values[usable & arm] for arm in arms], np.isin(values[usable], levels).all()
    counts = np.array([[(cell == level).sum() for level in levels] for cell in cells]) * has_levels
    differing = np.array([count_differing(cell, least) if len(cell) else 0 for cell in cells])
    return {
        "levels": counts,
        "level sites": counts.any(axis=0),
        "not binary": not has_levels,
        "present": np.array([len(cell) for cell in cells]),
        "missing": np.array([np.isnan(values[arm]).sum() for arm in arms]),
        "differing": differing,
        "varying": differing > 0,
        "dominated": np.array([name in rows.columns and dominates_part(rows, name, usable & arm) for arm in arms]),
    }
