"""What a site sends for FedECE: its sums of products or, under the paper's method, its votes and estimates."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags, Indices, Matrix, Position
from securefed.methods.ece.learning import independence
from securefed.methods.ece.least_squares import Regression, least_squares
from securefed.methods.linear.statistic import LinearStatistic
from securefed.results.remarks import counted
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Exponents, Rows, not_allowed
from securefed.tables.tensor_cells import cell_count, cells


class Scatter(LinearStatistic, omit_defaults=True):
    """The sums of products of the scaled columns, about the site's own means or about a common centre."""

    name = "scatter"
    encoding = Encoding(2.0**40, 2.0**-64)
    needs_independent_rows = False  # the slopes hold with repeats, and `Residuals` gives their clustered errors

    exponents: Exponents
    centre: list[float] | None
    """Each variable's mean over all sites, or None for the site's own means."""
    whole_sites: bool = False
    """Leave out the sites that lack a column."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return f"row counts and the covariance ({cell_count(len(coverage.variables), 2, 'full'):,} numbers)"

    def takes_partial_sites(self) -> bool:
        return not self.whole_sites

    def label(self) -> str:
        return "the covariance"

    def moment(self) -> tuple[int, int]:
        return 2, 1

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [cells(len(coverage.variables), 2)]

    def shape(self, coverage: Coverage) -> dict[str, Matrix]:
        (at,) = self.cells(coverage)
        return {"products": np.zeros(len(at)), "rows": coverage.denominators(at)[0]}

    def compute(self, rows: Rows) -> dict[str, Matrix]:
        (at,) = self.cells(rows.coverage)
        scale, matrix = 2 ** rows.own(self.exponents), rows.scatter
        if self.centre is not None:
            shift = rows.mean - rows.own(self.centre)
            matrix = matrix + rows.count * np.outer(shift, shift)
        is_held, local = rows.locate(at)
        products = np.zeros(len(at))
        products[is_held] = (matrix / np.outer(scale, scale))[*local.T]
        return {"products": products, "rows": rows.denominators(at)}


class _Votes(LinearStatistic):
    edges: list[tuple[Position, Position]]
    size: Position | None
    """The size of the conditioning sets: exactly this for `EdgeVotes`, and at most this for `SetVotes`."""
    alpha: Annotated[float, msgspec.Meta(gt=0, lt=1)]

    def _skeleton(self, coverage: Coverage) -> Flags:
        skeleton = np.zeros((len(coverage.variables),) * 2, bool)
        for a, b in self.edges:
            if not a < b < len(skeleton):
                raise not_allowed("an edge names an unknown variable")
            skeleton[a, b] = skeleton[b, a] = True
        return skeleton


class EdgeVotes(_Votes):
    """The site's vote on keeping each edge, from one round of PC-stable. It abstains if it can make no test."""

    name = "edge votes"
    encoding = Encoding(1, 1)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return f"a vote on each edge (up to {math.comb(len(coverage.variables), 2):,}), and whether it was cast"

    def label(self) -> str:
        return f"votes on each edge, given {counted(self.size or 0, 'other variable')}"

    def shape(self, coverage: Coverage) -> dict[str, Matrix]:
        return dict.fromkeys(("keep", "voters"), np.zeros(len(self.edges)))

    def compute(self, rows: Rows) -> dict[str, Any]:
        skeleton = self._skeleton(rows.coverage)
        p_values = independence.largest_p_values(_correlation(rows), rows.effective_rows, skeleton, self.size or 0)
        largest = np.array([p_values[edge] for edge in self.edges])
        return {"keep": largest < self.alpha, "voters": ~np.isnan(largest)}


class SetVotes(_Votes):
    """The site's vote on each set that might make two unjoined variables independent. Summed p-values break ties."""

    name = "separating-set votes"
    encoding = Encoding(1, 2.0**-20)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return "a vote and a p-value for each set that might separate two variables"

    def label(self) -> str:
        return "votes and summed p-values for each separating set"

    def shape(self, coverage: Coverage) -> dict[str, Matrix]:
        return dict.fromkeys(("votes", "p-values"), np.zeros(sum(map(len, self._candidates(coverage).values()))))

    def compute(self, rows: Rows) -> dict[str, Any]:
        candidates = self._candidates(rows.coverage)
        p_values = np.nan_to_num(independence.candidate_p_values(_correlation(rows), rows.effective_rows, candidates))
        return {"votes": p_values >= self.alpha, "p-values": p_values}

    def _candidates(self, coverage: Coverage) -> independence.Candidates:
        return independence.separating_candidates(self._skeleton(coverage), self.size)


class SiteEstimates(LinearStatistic):
    """The site's own slope in each regression, on the scaled columns. It abstains from any that it cannot fit."""

    name = "estimates"
    encoding = Encoding(2.0**140, 2.0**-100)

    exponents: Exponents
    regressions: list[Regression]
    by_rows: bool
    """Weight the site's slope by its rows. Otherwise all sites count equally."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return "for each regression: a slope, its variance, whether it was fitted, and from how many rows"

    def label(self) -> str:
        return "summed estimates and their variances"

    def weighting(self) -> str:
        return "rows" if self.by_rows else "equal"

    def shape(self, coverage: Coverage) -> dict[str, Matrix]:
        return dict.fromkeys(("sites", "slopes", "variances", "rows"), np.zeros(len(self.regressions)))

    def compute(self, rows: Rows) -> dict[str, Any]:
        _check_same_columns(rows)
        if any(max(one.outcome, one.treatment, *one.adjustment) >= len(rows.held) for one in self.regressions):
            raise not_allowed("a regression names an unknown variable")
        scale = 2 ** rows.own(self.exponents)
        weight = float(rows.count) if self.by_rows else 1.0
        found = least_squares(rows.scatter / np.outer(scale, scale), rows.count - 1, self.regressions)
        fitted = ~np.isnan(found.values)
        return {
            "sites": fitted,
            "rows": rows.count * fitted,
            "slopes": weight * np.nan_to_num(found.values),
            "variances": weight**2 * np.nan_to_num(found.variances),
        }


def _check_same_columns(rows: Rows) -> None:
    if not rows.coverage.is_complete:
        raise not_allowed("voting needs the same columns at every site")


def _correlation(rows: Rows) -> Matrix:
    """Return the site's own correlations, with 0 throughout for a constant column."""
    _check_same_columns(rows)
    spread = np.sqrt(rows.scatter.diagonal())
    spread[spread == 0] = np.inf
    return np.asarray(rows.scatter / np.outer(spread, spread))
