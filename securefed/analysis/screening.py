"""The small sum that gives a method the columns' scales, and the checks that they allow."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from securefed.analysis.extremes import BANDS, Order, Tail, own_tail
from securefed.analysis.statistic import Statistic
from securefed.analysis.subgroups import count_differing
from securefed.arrays import Flags, Matrix, Position
from securefed.encoding import Encoding
from securefed.errors import InputError, quoted
from securefed.federation import policy
from securefed.federation.total import Total
from securefed.tables.collinearity import collinear
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.tensor_cells import cells


@dataclass(frozen=True, eq=False)
class Scales:
    """The row counts, means and scales that the screening sum gave."""

    rows: int
    column_rows: Matrix
    centre: Matrix | None
    """Each column's mean over all sites, if the rows are to be treated as pooled."""
    exponents: list[int]
    """Sites divide column k by 2**exponents[k], which is exact and makes its variance at most 1."""

    @property
    def scale(self) -> Matrix:
        return np.asarray(np.ldexp(1.0, self.exponents))


class Screening(Statistic, omit_defaults=True):
    name = "screening"
    # Wide enough for the squares of values from 1e-30 to 1e30, since no scale is known yet.
    encoding = Encoding(2.0**240, 2.0**-260)

    pooled: bool
    """Add the columns' sums, for means over all sites."""
    collinear: bool
    """Add a flag for each column that others determine at the site."""
    partial_sites: bool = True
    """Whether a site that lacks some columns takes part. It must match the statistic that follows."""
    tails: tuple[tuple[Order, Position], ...] = ()
    """Add a `Tail` for each of these orders and columns."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        if coverage.study.edition > 1:
            return (
                "for each column its spread, its mean if rows are pooled, and whether it is collinear; if one value "
                "stands out at some site, also a sum of powers, to within a factor of 2"
            )
        return (
            "the row count; for each column its spread, its mean if rows are pooled, how many people differ from the "
            f"rest (counted up to {coverage.study.rules.min_differing}), and whether it is collinear"
        )

    def label(self) -> str:
        return (
            f"row counts, and each column's {'mean and ' if self.pooled else ''}spread"
            + ", with a rough sum of powers where a value stands out" * bool(self.tails)
        )

    def takes_partial_sites(self) -> bool:
        return self.partial_sites

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        size = len(coverage.variables)
        optional = {"sums": self.pooled, "differing": _differing_limit(coverage), "collinear": self.collinear}
        like = {"rows": 0, "column_rows": coverage.denominators(cells(size, 1))[0], "squares": np.zeros(size)}
        like |= {"tails": np.zeros((len(self.tails), len(BANDS)))} if self.tails else {}
        return like | {name: np.zeros(size) for name, is_sent in optional.items() if is_sent}

    def compute(self, rows: Rows) -> dict[str, Any]:
        count, squares = len(rows), [Fraction(square) for square in rows.scatter.diagonal()]
        statistic = {"rows": count, "column_rows": rows.denominators(cells(len(rows.held), 1))}
        if self.pooled:
            # As fractions, so that a large offset cancels exactly at the coordinator.
            means = [Fraction(mean) for mean in rows.mean]
            statistic["sums"] = rows.spread([count * mean for mean in means])
            squares = [square + count * mean**2 for square, mean in zip(squares, means, strict=True)]
        statistic["squares"] = rows.spread(squares)
        if limit := _differing_limit(rows.coverage):
            statistic["differing"] = rows.spread([count_differing(rows[name], limit) for name in rows.columns])
        if self.collinear:
            statistic["collinear"] = rows.spread(collinear(rows.scatter) & (count > len(squares) + 3))
        if self.tails:
            if max(column for _, column in self.tails) >= len(rows.held):
                raise not_allowed("a tail names an unknown variable")
            statistic["tails"] = np.array([own_tail(rows, *tail) for tail in self.tails])
        return statistic

    def read_tails(self, total: Total) -> tuple[Tail, ...]:
        totals = total.value["tails"] @ BANDS if self.tails else []
        return tuple(Tail(*asked, float(tail)) for asked, tail in zip(self.tails, totals, strict=True))

    def scales(self, total: Total, coverage: Coverage) -> Scales:
        """Read the sum at the coordinator, and refuse columns that cannot be analysed or may not be."""
        group = coverage.denominators(cells(len(coverage.variables), 1))[1]
        rows, column_rows = int(total.value["rows"]), total.value["column_rows"][group]
        squares, centre = total.value["squares"], None
        if self.pooled:
            squares = (total.exact["squares"] - total.exact["sums"] ** 2 / total.exact["column_rows"][group]).astype(
                float
            )
            centre = total.value["sums"] / column_rows
        self._check(rows, squares / column_rows, total.value, coverage)
        return Scales(rows, column_rows, centre, np.ceil(np.log2(squares / column_rows) / 2).astype(int).tolist())

    def _check(self, rows: int, variances: Matrix, sums: dict[str, Any], coverage: Coverage) -> None:
        names = coverage.variables
        if (constant := variances < 1e-66).any():
            where = "" if self.pooled else " within every site"
            raise constant_columns(coverage, constant, where)
        check_enough_rows(coverage, rows, self.pooled)
        if "differing" in sums:
            policy.check_rare_values(coverage.study, dict(zip(names, sums["differing"], strict=True)))
        flags = sums.get("collinear", np.zeros(len(names)))
        # A relation that fails at some site which holds all its columns is a coincidence.
        if (marked := flags > 0).any() and flags[marked].min() >= coverage.held[:, marked].all(axis=1).sum():
            raise collinear_columns(coverage, marked)


def check_enough_rows(coverage: Coverage, rows: int, pooled: bool) -> None:
    if rows - (1 if pooled else len(coverage.held)) <= len(names := coverage.variables):
        raise InputError(
            f"{rows} rows are too few for the {len(names)} columns {quoted(names)}; use fewer columns or more rows"
        )


def constant_columns(coverage: Coverage, marked: Flags, where: str) -> InputError:
    return InputError(f"the column {coverage.names(marked)} is constant{where}; leave it out")


def collinear_columns(coverage: Coverage, marked: Flags) -> InputError:
    return InputError(
        f"the columns {coverage.names(marked)} are duplicated or collinear: some determine another; leave one out"
    )


def _differing_limit(coverage: Coverage) -> int:
    """A study of the first edition has no `Counts`, and counts the people who differ here."""
    return coverage.study.rules.min_differing if coverage.study.edition == 1 else 0
