"""Regressions on a covariance that was summed over the sites.

If the sites hold different columns, each entry of the covariance comes from the sites that hold both of its columns.
The entries then rest on different rows, and the standard errors here allow for that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from securefed.analysis.profile import Profile
from securefed.analysis.screening.scales import collinear_columns
from securefed.array_types import Flags, Matrix
from securefed.errors import quoted
from securefed.forking import cached_property
from securefed.results.remarks import Remark, warning
from securefed.tables.collinearity import SINGULAR, collinear, correlation

_LEAST_EIGENVALUE = 1e-4


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance over all sites, and regressions on it."""

    matrix: Matrix
    """Positive definite."""
    freedom: Matrix
    """Each entry's degrees of freedom, divided by `inflation`."""
    held: Flags
    """[site, variable]: whether the site holds the column."""
    inflation: float = field(default=1.0, kw_only=True)
    """1 plus the variance of the rows' secret weights. Blurred rows are as precise as that many times fewer rows."""
    repaired: tuple[str, ...] = field(default=(), kw_only=True)
    """If the summed matrix was not positive definite: the columns that were mainly responsible."""

    @classmethod
    def of_sums(cls, profile: Profile, matrix: Matrix, freedom: Matrix, held: Flags) -> Covariance:
        """Take a positive definite matrix, and lower its degrees of freedom to allow for any blurring."""
        inflation = 1 + profile.scales.blur.overall
        return cls(matrix, freedom / inflation, held, inflation=inflation)

    @classmethod
    def checked(cls, profile: Profile, matrix: Matrix, freedom: Matrix) -> Covariance:
        """Refuse collinear columns, and repair a matrix that is not positive definite."""
        coverage = profile.coverage
        is_collinear = collinear(matrix)
        if is_collinear.any():
            raise collinear_columns(coverage, is_collinear)
        repaired: tuple[str, ...] = ()
        values, vectors = np.linalg.eigh(correlation(matrix))
        if values[0] < SINGULAR:
            loadings = (vectors[:, values < 0] ** 2).sum(axis=1)
            repaired = tuple(compress(coverage.variables, loadings > loadings.max() / 10))
            spread = np.sqrt(matrix.diagonal())
            reflected = (vectors * np.maximum(np.abs(values), _LEAST_EIGENVALUE)) @ vectors.T
            matrix = correlation(reflected) * np.outer(spread, spread)
        held = coverage.held[coverage.takes_part]
        return replace(cls.of_sums(profile, matrix, freedom, held), repaired=repaired)

    @property
    def remarks(self) -> list[Remark]:
        if not self.repaired:
            return []
        return [
            warning(
                f"the summed covariance is not positive definite, mainly in {quoted(self.repaired)}: the sites that "
                "hold different pairs of columns disagree, or have too few rows. Its negative eigenvalues were made "
                "positive; do not trust the edges at these variables"
            )
        ]

    @cached_property
    def is_complete(self) -> bool:
        """Whether every site holds every column, so that all entries come from the same rows."""
        return bool(self.held.all())

    @cached_property
    def rows(self) -> float:
        """The mean of the entries' degrees of freedom."""
        return float(self.freedom.mean())

    @property
    def unblurred_rows(self) -> float:
        """`rows` without the reduction for blurring: the number by which the sums of products were divided."""
        return self.rows * self.inflation

    @cached_property
    def effective_rows(self) -> float:
        """How many complete rows would make regressions as precise as they are here."""
        if self.is_complete:
            return self.rows
        size = len(self.matrix)
        precision = np.linalg.inv(self.matrix)
        variance_ratios = []
        for outcome in self.rank[:: 1 + size // 30]:  # about 30 regressions are enough for a median
            others = [other for other in range(size) if other != outcome]
            residual = 1 / precision[outcome, outcome]
            # The variances that complete rows would give, read off the inverse.
            ideal = (precision.diagonal() - residual * precision[outcome] ** 2)[others] * residual / self.rows
            variance_ratios.append(np.mean(self.regress(outcome, others)[1] / ideal))
        return max(self.rows / max(float(np.median(variance_ratios)), 1), 10)

    @cached_property
    def rank(self) -> list[int]:
        """The variables from the least to the most correlated with the others.

        Graph searches break ties in this order, so that their result depends neither on the columns' units nor on how
        the columns are listed.
        """
        return [int(node) for node in np.argsort((correlation(self.matrix) ** 2).sum(axis=0), kind="stable")]

    def part(self, kept: Sequence[int]) -> Covariance:
        """Return the covariance of the variables at these positions."""
        at = np.ix_(kept, kept)
        return Covariance(self.matrix[at], self.freedom[at], self.held[:, kept], inflation=self.inflation)

    def drawn(self, generator: np.random.Generator) -> Covariance:
        """Return a random covariance, such as another sample of the same size might have given."""
        rows = self.effective_rows
        matrix = self._sampled(generator, rows)
        return Covariance(matrix, np.full(matrix.shape, rows), np.ones((1, len(matrix)), bool))

    def regress(self, outcome: int, predictors: Sequence[int]) -> tuple[Matrix, Matrix]:
        """Return the least-squares slopes of one variable on others, and the variances of those slopes."""
        chosen = list(predictors)
        block, cross = self.matrix[chosen][:, chosen], self.matrix[chosen, outcome]
        precision = np.linalg.inv(block)
        weights = np.linalg.solve(block, cross)
        if self.is_complete:
            residual = max(self.matrix[outcome, outcome] - weights @ cross, 0)
            return weights, precision.diagonal() * residual / (self.rows - len(chosen))
        return weights, ((precision @ self._score_covariance(outcome, chosen, weights)) * precision).sum(axis=1)

    def _sampled(self, generator: np.random.Generator, rows: float) -> Matrix:
        """Draw from the Wishart distribution, by Bartlett's decomposition.

        The factor is taken in the order of `rank`, so that the draw does not depend on how the columns are listed.
        """
        size = len(self.matrix)
        factor = np.linalg.cholesky(self.matrix[np.ix_(self.rank, self.rank)])[np.argsort(self.rank)]
        bartlett = np.tril(generator.normal(size=(size, size)), -1)
        np.fill_diagonal(bartlett, np.sqrt(generator.chisquare(np.maximum(rows - np.arange(size), 1))))
        root = factor @ bartlett
        return np.asarray(root @ root.T / rows)

    def _score_covariance(self, outcome: int, predictors: list[int], weights: Matrix) -> Matrix:
        """Return the covariance of the normal equations' errors, by the delta method.

        A site's entries ab and cd covary as (Σac·Σbd + Σad·Σbc) / n. On complete data these terms cancel, apart from
        the residual variance. If the entries come from different sites they do not cancel, and the usual formula
        would overstate the precision.
        """
        involved = [*predictors, outcome]
        matrix = self.matrix[involved][:, involved]
        loadings = self._shares[:, predictors][:, :, involved] * np.append(-weights, 1)
        products = loadings @ matrix
        swapped = products[:, :, :-1]
        terms = matrix[:-1, :-1] * (products @ loadings.swapaxes(1, 2)) + swapped * swapped.swapaxes(1, 2)
        return np.asarray(terms.sum(axis=0))

    @cached_property
    def _shares(self) -> Matrix:
        """Return each group of sites' share of each entry, over √n. A group is the sites that hold the same columns.

        The sites' sizes are secret, so all the sites behind an entry are taken to be equally large.
        """
        kinds, copies = np.unique(self.held, axis=0, return_counts=True)
        holds = kinds[:, :, None] & kinds[:, None, :]
        sites = np.tensordot(copies, holds, 1)
        return np.asarray(holds * np.sqrt(copies[:, None, None] / (sites * self.freedom)))
