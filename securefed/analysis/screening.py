"""The first, small sum of every analysis: counts and scales, and the checks that they allow."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from securefed.analysis.arrays import Flags, Matrix
from securefed.analysis.cells import cells
from securefed.analysis.collinearity import collinear
from securefed.analysis.coverage import Coverage
from securefed.analysis.rows import Rows
from securefed.analysis.statistic import Statistic
from securefed.encoding import Encoding
from securefed.errors import InputError, quoted
from securefed.federation import policy
from securefed.federation.total import Total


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

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "the row count; for each column its spread, its mean if rows are pooled, how many people differ from the "
            f"rest (counted up to {coverage.study.rules.min_differing}), and whether it is collinear"
        )

    def label(self) -> str:
        return f"row counts, and each column's {'mean and ' if self.pooled else ''}spread"

    def takes_partial_sites(self) -> bool:
        return self.partial_sites

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        size = len(coverage.variables)
        optional = {"sums": self.pooled, "differing": coverage.study.rules.min_differing, "collinear": self.collinear}
        like = {"rows": 0, "column_rows": coverage.denominators(cells(size, 1))[0], "squares": np.zeros(size)}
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
        if limit := rows.coverage.study.rules.min_differing:
            statistic["differing"] = rows.spread([_differing(rows[name], limit) for name in rows.columns])
        if self.collinear:
            statistic["collinear"] = rows.spread(collinear(rows.scatter) & (count > len(squares) + 3))
        return statistic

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
            raise InputError(f"the column {coverage.names(constant)} is constant{where}; leave it out")
        if rows - (1 if self.pooled else len(coverage.held)) <= len(names):
            raise InputError(
                f"{rows} rows are too few for the {len(names)} columns {quoted(names)}; use fewer columns or more rows"
            )
        if "differing" in sums:
            policy.check_rare_values(coverage.study, dict(zip(names, sums["differing"], strict=True)))
        flags = sums.get("collinear", np.zeros(len(names)))
        # A relation that fails at some site which holds all its columns is a coincidence.
        if (marked := flags > 0).any() and flags[marked].min() >= coverage.held[:, marked].all(axis=1).sum():
            raise collinear_columns(coverage, marked)


def collinear_columns(coverage: Coverage, marked: Flags) -> InputError:
    return InputError(
        f"the columns {coverage.names(marked)} are duplicated or collinear: some determine another; leave one out"
    )


def _differing(column: Matrix, limit: int) -> int:
    """Count the rows without the column's commonest value, up to `limit`: the rule needs no more."""
    if len(set(column[: 2 * limit].tolist())) > limit:
        return limit
    return min(limit, len(column) - int(np.unique(column, return_counts=True)[1].max()))
