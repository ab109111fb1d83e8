"""The coordinator's side of one analysis: it screens the data, asks for sums, and keeps count of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from securefed import progress
from securefed.analysis import screening as screening_statistic
from securefed.analysis.arrays import Flags, Indices, Matrix
from securefed.analysis.cells import cells
from securefed.analysis.coverage import Coverage
from securefed.errors import InputError, quoted
from securefed.federation.connection import Connection
from securefed.federation.disclosure import Disclosure, Release
from securefed.federation.layout import layout_of, size_of
from securefed.federation.total import Total


class Session:
    """Attributes from `rows` on are set by `screen`."""

    rows: int
    column_rows: Matrix
    centre: Matrix | None
    """Each column's mean over all sites, if the rows are to be treated as pooled."""
    exponents: list[int]
    """Sites divide column k by 2**exponents[k], which is exact and makes its variance at most 1."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self.study = connection, connection.study
        self.coverage = Coverage.of(self.study)
        self.variables = self.coverage.variables
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.caveats: list[str] = []
        self._released: list[Release] = []
        self._allowance = math.inf

    def screen(self, following: Sequence[str], pooled: bool = False, covariance_follows: bool = True) -> None:
        """Check coverage and that the `following` statistics are allowed; run the first sum; refuse bad data."""
        coverage, size = self.coverage, len(self.variables)
        for statistic in following:
            self.study.encoding(statistic)
        coverage.check_pairs(self.study.min_contributors)
        sites, group = coverage.groups(cells(size, 1))
        # Only a covariance whose cells all come from the same rows shows a collinearity by itself.
        flagged = not (covariance_follows and coverage.is_complete)
        optional = {"sums": pooled, "differing": self.study.rules.min_differing, "collinear": flagged}
        like = {"rows": 0, "column_rows": np.zeros(len(sites)), "squares": np.zeros(size)}
        like |= {name: np.zeros(size) for name, is_sent in optional.items() if is_sent}
        what = f"row counts, and each column's {'mean and ' if pooled else ''}spread"
        total = self.sum(screening_statistic.NAME, like, {"pooled": pooled, "collinear": flagged}, what)

        self.rows, self.column_rows = int(total.value["rows"]), total.value["column_rows"][group]
        squares, self.centre = total.value["squares"], None
        if pooled:
            sums = total.exact["sums"]
            squares = (total.exact["squares"] - sums**2 / total.exact["column_rows"][group]).astype(float)
            self.centre = total.value["sums"] / self.column_rows
        self._check_columns(squares / self.column_rows, total.value, pooled)
        self.exponents = np.ceil(np.log2(squares / self.column_rows) / 2).astype(int).tolist()
        if (ratio := self.study.rules.max_release_ratio) is not None:
            self._allowance = ratio * self.column_rows.sum()
        if not coverage.is_complete:
            self.caveats.append("Sites hold different columns, so the row counts per cell can give a site's row count.")
        if (fewest := coverage.contributors(cells(size, 2)).min()) < 3:
            self.caveats.append(f"Some released cells come from {'one site alone' if fewest == 1 else 'two sites'}.")

    @property
    def scale(self) -> Matrix:
        return np.asarray(np.ldexp(1.0, self.exponents))

    def may_release(self, numbers: int) -> bool:
        return self._numbers_released + numbers < self._allowance

    def sum(self, statistic: str, like: Any, params: Mapping[str, Any], what: str) -> Total:
        numbers = size_of(layout_of(like))
        if not self.may_release(numbers):
            needed = self._numbers_released + numbers
            raise InputError(
                f"rule of released numbers: {needed:,} would be released from {self.rows:,} rows of "
                f"{quoted(self.variables)}, enough to put the rows at risk; use fewer columns or more rows, or allow "
                f"it with max_release_ratio={math.floor(100 * needed / self.column_rows.sum() + 1) / 100}"
            )
        total = self._connection.sum(like, statistic, params)
        self._released.append(Release(what, numbers))
        progress.report("solving")
        return total

    def denominators(self, at: Indices) -> tuple[Matrix, Indices]:
        """Return zeros shaped like the sites' row counts for these cells, and each cell's place in them."""
        sites, group = self.coverage.groups(at)
        return np.zeros(len(sites)), group

    def disclosure(self) -> Disclosure:
        return Disclosure.of(self.study, self._released, self.study.site_names, self.caveats)

    @property
    def _numbers_released(self) -> int:
        return sum(release.numbers for release in self._released)

    def _check_columns(self, variances: Matrix, sums: Mapping[str, Any], pooled: bool) -> None:
        coverage, limit = self.coverage, self.study.rules.min_differing
        if (constant := variances < 1e-66).any():
            where = "" if pooled else " within every site"
            raise InputError(f"the column {coverage.names(constant)} is constant{where}; leave it out")
        if self.rows - (1 if pooled else len(coverage.held)) <= len(self.variables):
            raise InputError(
                f"{self.rows} rows are too few for the {len(self.variables)} columns {quoted(self.variables)}; "
                "use fewer columns or more rows"
            )
        if limit and (rare := sums["differing"] < limit).any():
            raise InputError(
                f"rule of rare values: fewer than {limit} people differ from the rest of their site in "
                f"{coverage.names(rare)}, and the sums could give their rows away; leave that out, or lower "
                "min_differing"
            )
        flags = sums.get("collinear", np.zeros(len(self.variables)))
        # A relation that fails at some site which holds all its columns is a coincidence.
        if (marked := flags > 0).any() and flags[marked].min() >= coverage.held[:, marked].all(axis=1).sum():
            raise collinear_columns(coverage, marked)


def collinear_columns(coverage: Coverage, marked: Flags) -> InputError:
    return InputError(
        f"the columns {coverage.names(marked)} are duplicated or collinear: some determine another; leave one out"
    )
