"""What a site sends for a baseline table: its counts by arm, and then what the rules allow of means and quartiles."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.analysis.screening.rule_counts import NOISY_COUNTS
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags, Indices, Matrix
from securefed.disclosure.rule import AnalysisPlan, Proposal
from securefed.tables.coverage import Coverage
from securefed.tables.noise import NoiseLabels, noise_labels
from securefed.tables.rows import Rows, not_allowed

_FINEST = 10_000
"""Under blurring, a site counts in no bins that are narrower than its standard deviation divided by this."""


class _Baseline(Statistic):
    keeps_incomplete_rows = True

    by: str | None

    def takes_partial_sites(self) -> bool:
        return True

    def subgroups(self) -> tuple[str, ...]:
        return (self.by,) if self.by else ()

    def arms(self, coverage: Coverage) -> int:
        return coverage.level_count(self.by) if self.by else 1

    def _in_arms(self, rows: Rows) -> list[Flags]:
        if self.by is None:
            return [np.ones(len(rows), bool)]
        return [rows[self.by] == arm for arm in range(self.arms(rows.coverage))]

    def _noise_by_arm(self, rows: Rows, labels: NoiseLabels) -> Matrix:
        """Return [count, arm]: the noise for these counts in each arm.

        Part of the noise is the same whichever column defines the arms. Otherwise the coordinator could ask for many
        tables, and average the noise out of the count over everyone.
        """
        arms = self.arms(rows.coverage)
        noise = np.repeat(rows.blur.count_noise(labels)[:, None] / arms, arms, axis=1)
        if self.by:
            noise += rows.blur.count_noise(np.add.outer(labels, noise_labels(self.by, range(arms))))
        return noise

    def _labelled(self, what: str) -> str:
        return f"{what}, by {self.by}" if self.by else what


class BaselineCounts(_Baseline):
    """Each arm's size, and for each column the people at each level and with a missing value, by arm."""

    name = "baseline counts"
    encoding = NOISY_COUNTS

    with_levels: list[str]
    """The binary columns and categories. Of the other columns, only the missing values are counted."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a baseline table, the size of each arm and each column's missing values; by arm, the people at each "
            f"level ({_how_counted(coverage)}); and the sites that have each level"
        )

    def label(self) -> str:
        return self._labelled("counts of each level and of missing values")

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        arms, columns = self.arms(coverage), {}
        for name in coverage.variables:
            levels = coverage.level_count(name) if name in self.with_levels else 0
            columns[name] = {
                "levels": np.zeros((levels, arms)),
                "occurs": np.zeros(levels),
                "sites": np.zeros(levels),
                "missing": 0,
                "missing by arm": np.zeros(arms),
            }
        columns.pop(self.by or "", None)
        return {"sizes": np.zeros(arms), "blurred sizes": 0, "columns": list(columns.values())}

    def compute(self, rows: Rows) -> dict[str, Any]:
        in_arms, counts = np.array(self._in_arms(rows)), self.shape(rows.coverage)
        counts["sizes"] = np.array([rows.count])
        if self.by:
            weights = rows.blur.for_exact_count(self.by)
            counts["sizes"], counts["blurred sizes"] = in_arms @ weights.values, weights.variances.any()
        names = [name for name in rows.coverage.variables if name != self.by]
        for own, name in zip(counts["columns"], names, strict=True):
            values = rows[name] if name in rows.columns else np.full(len(rows), np.nan)
            own["missing by arm"] = self._by_arm(rows, in_arms & np.isnan(values), name, None)
            own["missing"] = np.isnan(values).sum()
            if rows.blur.hides_missing_values(name):
                own["missing"] = own["missing by arm"].sum()
            for level in range(len(own["sites"])):
                label = noise_labels(name, [level], "occurs")
                (own["occurs"][level],) = rows.blur.presence((values == level).any(keepdims=True), label)
                own["sites"][level] = _counts_as_having(rows, name, values, level)
                own["levels"][level] = self._by_arm(rows, in_arms & (values == level), name, level)
        return counts

    def _by_arm(self, rows: Rows, marked: Flags, name: str, level: int | None) -> Matrix:
        """Count the marked rows in each arm, with noise if totals are blurred."""
        return np.asarray(marked.sum(axis=1) + self._noise_by_arm(rows, noise_labels(name, [level]))[0])


def _counts_as_having(rows: Rows, name: str, values: Matrix, level: int) -> bool:
    """Say whether this site adds to the exact count of the sites that have a level.

    For a rare level, a count of sites would come close to a count of people. The site is then counted only if most
    of its people have that level.
    """
    people = (values == level).sum()
    if 2 * people > (~np.isnan(values)).sum():
        return rows.blur.counts_as_site()
    return bool(people) and rows.blur.counts_as_site(name) and rows.blur.counts_as_site(name, level)


class BaselineMeans(_Baseline):
    """Four weighted sums for each column and arm: of 1, of the values, of their squares, and of the variance that the
    secret weights add to the mean."""

    name = "baseline means"
    # Wide enough for the squares of values from 1e-30 to 1e30, since no scale is known.
    encoding = Encoding(2.0**240, 2.0**-260)

    by_arm: list[str]
    overall: list[str]
    """The columns that are summed over everyone, because the rules forbid their sums in some arm."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a baseline table, by arm: the sum of each number and of its square, where at least "
            f"{coverage.study.rules.min_differing} people differ in it and no one is extreme"
        )

    def label(self) -> str:
        return self._labelled("sums of numbers and their squares")

    def columns(self) -> list[str]:
        return [*self.by_arm, *self.overall]

    def moment(self) -> tuple[int, int]:
        return 2, 1

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [np.flatnonzero(np.isin(coverage.variables, self.columns()))[:, None]]

    def proposal(self, coverage: Coverage, plan: AnalysisPlan) -> Proposal:
        return replace(super().proposal(coverage, plan), columns_in_strata=tuple(self.by_arm))

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        return {
            "by arm": np.zeros((len(self.by_arm), self.arms(coverage), 4)),
            "overall": np.zeros((len(self.overall), 1, 4)),
        }

    def compute(self, rows: Rows) -> dict[str, Any]:
        sums = {what: zeros.astype(object) for what, zeros in self.shape(rows.coverage).items()}
        for own, name in zip(sums["by arm"], self.by_arm, strict=True):
            own[:] = [_sums(rows, name, self.subgroups(), marked) for marked in self._in_arms(rows)]
        for own, name in zip(sums["overall"], self.overall, strict=True):
            own[:] = [_sums(rows, name, (), np.ones(len(rows), bool))]
        return sums


def _sums(rows: Rows, name: str, by: tuple[str, ...], marked: Flags) -> list[Fraction]:
    if name not in rows.columns or not (marked := marked & ~np.isnan(rows[name])).any():
        return [Fraction(0)] * 4
    weights, variances = (own[marked] for own in rows.blur.weights_of([name, *by]))
    values = rows[name][marked]
    shift = np.average(values - values[0], weights=weights)
    squares = weights * np.square(values - values[0] - shift)
    # As fractions, so that a large offset cancels exactly at the coordinator.
    people, mean = Fraction(weights.sum()), Fraction(values[0]) + Fraction(shift)
    return [people, people * mean, Fraction(squares.sum()) + people * mean**2, Fraction(squares @ variances)]


class Bins(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Some of the bins of one column. Bin k holds the values above k × 10^exponent, up to (k + 1) × 10^exponent.

    The coordinator cannot shift the bins. If it could, it could ask for one count in many ways, and average the noise.
    """

    column: str
    exponent: Annotated[int, msgspec.Meta(ge=-60, le=60)]
    numbers: Annotated[list[Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]], msgspec.Meta(min_length=1)]
    counts_beyond: bool = False
    """Whether the first and the last bin also hold all the values beyond them."""

    def __post_init__(self) -> None:
        if self.numbers != sorted(set(self.numbers)):
            raise ValueError("bins must be listed in order, each only once")


class BaselineBins(_Baseline):
    """For each of some columns: the people in each of its bins by arm, and whether any value is off the bins' edges."""

    name = "baseline bins"
    encoding = NOISY_COUNTS

    bins: list[Bins]

    def __post_init__(self) -> None:
        if len(self.columns()) > len(set(self.columns())):
            raise ValueError("a column may have only one set of bins in a sum")

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a baseline table's medians and quartiles, by arm: the people whose value of a number lies between two "
            f"round values ({_how_counted(coverage)}). This takes up to three sums"
        )

    def label(self) -> str:
        return self._labelled("counts of the values in bins")

    def columns(self) -> list[str]:
        return [bins.column for bins in self.bins]

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [np.flatnonzero(np.isin(coverage.variables, self.columns()))[:, None]]

    def shape(self, coverage: Coverage) -> list[dict[str, Any]]:
        return [
            {"counts": np.zeros((len(bins.numbers), self.arms(coverage))), "off the edges": 0} for bins in self.bins
        ]

    def compute(self, rows: Rows) -> list[dict[str, Any]]:
        sums = self.shape(rows.coverage)
        for own, bins in zip(sums, self.bins, strict=True):
            own["counts"] = own["counts"] + self._noise(rows, bins)
            if bins.column not in rows.columns or not len(values := rows.present(bins.column)):
                continue
            width = 10.0**bins.exponent
            if rows.coverage.study.is_blurred and width < values.std() / _FINEST:
                raise not_allowed("its bins are so narrow that they could follow a single value")
            in_widths = np.round(rows[bins.column] / width, 6)  # so that 0.3 / 0.1 is 3
            numbers = np.ceil(in_widths) - 1
            if bins.counts_beyond:
                numbers = np.clip(numbers, bins.numbers[0], bins.numbers[-1])
            for arm, in_arm in enumerate(self._in_arms(rows)):
                counted = numbers[in_arm & np.isin(numbers, bins.numbers)]
                own["counts"][:, arm] += np.bincount(np.searchsorted(bins.numbers, counted), None, len(bins.numbers))
            is_off = np.array([(in_widths % 1 > 0).any()])
            (own["off the edges"],) = rows.blur.presence(is_off, noise_labels(bins.column, [bins.exponent], "edges"))
        return sums

    def _noise(self, rows: Rows, bins: Bins) -> Matrix | float:
        if not rows.coverage.study.is_blurred:
            return 0.0
        labels = noise_labels(bins.column, bins.numbers, f"bins of 1e{bins.exponent}")
        if bins.counts_beyond:
            labels[[0, -1]] += noise_labels(bins.column, range(2), "beyond")
        return self._noise_by_arm(rows, labels)


def _how_counted(coverage: Coverage) -> str:
    return "with noise" if coverage.study.is_blurred else "exactly, however few they are"
