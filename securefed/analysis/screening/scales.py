"""The last opening sum, which gives each column's scale, and the checks of the data that it makes possible."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError, quoted
from securefed.protocol.total import Total
from securefed.tables.collinearity import collinear
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows
from securefed.tables.tensor_cells import cells


@dataclass(frozen=True)
class BlurSize:
    """The variance that the secret weights add to an estimate, as a share of its sampling variance.

    Everything here is 0 if totals are exact.
    """

    overall: float = 0
    """The mean variance of a row's weight."""
    by_column: Mapping[str, float] = field(default_factory=dict)
    """The same mean for each column, with each row counted by its squared deviation in that column.

    It is larger than `overall`, because rows that are far out have noisier weights.
    """

    @property
    def typical(self) -> float:
        """The added variance for the slope between two typical columns."""
        return max(2 * float(np.median([*self.by_column.values()] or 0)) - self.overall, self.overall)

    def of_slope(self, treatment: str, outcome: str) -> float:
        both = self.by_column.get(treatment, 0) + self.by_column.get(outcome, 0)
        return max(both - self.overall, self.overall)


@dataclass(frozen=True, eq=False)
class Scales:
    """What the total of `ColumnScales` says about each column."""

    column_rows: Matrix
    """How many rows have each column."""
    centre: Matrix | None
    """Each column's mean over all sites, if the rows are to be treated as pooled."""
    exponents: list[int]
    """Sites divide column k by 2**exponents[k], which is exact and makes its variance at most 1."""
    blur: BlurSize = field(default_factory=BlurSize)
    spread: Matrix | None = None
    """Each column's standard deviation: about `centre` if there is one, and otherwise within the sites."""

    @property
    def scale(self) -> Matrix:
        return np.asarray(np.ldexp(1.0, self.exponents))

    def mean_and_spread(self, position: int) -> tuple[float, float]:
        """Return one column's mean and standard deviation over all sites. This needs pooled scales."""
        assert self.centre is not None
        assert self.spread is not None
        return float(self.centre[position]), float(self.spread[position])


class ColumnScales(Statistic, omit_defaults=True):
    """Each column's rows and sum of squares. Later sums divide the columns by their scales, to fit the encoding."""

    name = "screening"
    # Wide enough for the squares of values from 1e-30 to 1e30, since no scale is known yet.
    encoding = Encoding(2.0**240, 2.0**-260)

    pooled: bool
    """Also sum the columns' values, to find their means over all sites."""
    collinear: bool
    """Also count, for each column, the sites at which other columns determine it."""
    partial_sites: bool = True
    """Whether a site that lacks some columns takes part. It must match the statistic that follows."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return "for each column its spread, its mean if rows are pooled, and whether it is collinear"

    def label(self) -> str:
        return f"row counts, and each column's {'mean and ' if self.pooled else ''}spread"

    def moment(self) -> tuple[int, int]:
        """The rule of extreme values applies, since a sum of squares would show how large an extreme value is."""
        return 2, 1

    def takes_partial_sites(self) -> bool:
        return self.partial_sites

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        size = len(coverage.variables)
        like = {"rows": 0, "column_rows": coverage.denominators(cells(size, 1))[0], "squares": np.zeros(size)}
        if coverage.study.is_blurred:
            like |= {"blur": 0, "blur by column": np.zeros(size)}
        optional = {"sums": self.pooled, "collinear": self.collinear}
        return like | {name: np.zeros(size) for name, is_sent in optional.items() if is_sent}

    def compute(self, rows: Rows) -> dict[str, Any]:
        count, squares = rows.count, [Fraction(square) for square in rows.scatter.diagonal()]
        statistic = {"rows": count, "column_rows": rows.denominators(cells(len(rows.held), 1))}
        if self.pooled:
            # As fractions, so that a large offset cancels exactly at the coordinator.
            means = [Fraction(mean) for mean in rows.mean]
            statistic["sums"] = rows.spread([count * mean for mean in means])
            squares = [square + count * mean**2 for square, mean in zip(squares, means, strict=True)]
        statistic["squares"] = rows.spread(squares)
        if self.collinear:
            statistic["collinear"] = rows.spread(collinear(rows.scatter) & (count > len(squares) + 3))
        if rows.coverage.study.is_blurred:
            noise = rows.weights * rows.blur.weights.variances
            deviations = (np.square(rows[name] - mean) for name, mean in zip(rows.columns, rows.mean, strict=True))
            statistic["blur"] = noise.sum()
            statistic["blur by column"] = rows.spread([noise @ own for own in deviations])
        return statistic

    def read(self, total: Total, coverage: Coverage) -> Scales:
        """Read the total at the coordinator, and refuse constant or collinear columns."""
        group = coverage.denominators(cells(len(coverage.variables), 1))[1]
        rows, column_rows = int(total.value["rows"]), total.value["column_rows"][group]
        squares, centre = total.value["squares"], None
        if self.pooled:
            exact = total.exact
            squares = (exact["squares"] - exact["sums"] ** 2 / exact["column_rows"][group]).astype(float)
            centre = total.value["sums"] / column_rows
        self._check(rows, squares / column_rows, total.value, coverage)
        exponents = np.ceil(np.log2(squares / column_rows) / 2).astype(int).tolist()
        blur = BlurSize()
        if coverage.study.is_blurred:
            by_column = dict(zip(coverage.variables, (total.value["blur by column"] / squares).tolist(), strict=True))
            blur = BlurSize(float(total.value["blur"] / rows), by_column)
        return Scales(column_rows, centre, exponents, blur, np.sqrt(squares / column_rows))

    def _check(self, rows: int, variances: Matrix, sums: dict[str, Any], coverage: Coverage) -> None:
        names = coverage.variables
        constant = variances < 1e-66
        if constant.any():
            where = "" if self.pooled else " within every site"
            raise constant_columns(coverage, constant, where)
        check_enough_rows(coverage, rows, self.pooled)
        flags = sums.get("collinear", np.zeros(len(names)))
        marked = flags > 0
        # The columns count as collinear only if they are so at every site that holds them all.
        if marked.any() and flags[marked].min() >= coverage.held[:, marked].all(axis=1).sum():
            raise collinear_columns(coverage, marked)


def check_enough_rows(coverage: Coverage, rows: int, pooled: bool) -> None:
    names = coverage.variables
    means = 1 if pooled else len(coverage.held)
    if rows - means <= len(names):
        raise InputError(
            f"{rows} rows are too few for the {len(names)} columns {quoted(names)}; use fewer columns or more rows"
        )


def constant_columns(coverage: Coverage, marked: Flags, where: str) -> InputError:
    return InputError(f"the column {coverage.names(marked)} is constant{where}; leave it out")


def collinear_columns(coverage: Coverage, marked: Flags) -> InputError:
    return InputError(
        f"the columns {coverage.names(marked)} are duplicated or collinear: some determine another; leave one out"
    )
