"""Regressions on a summed covariance, with standard errors that allow for cells from different rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from securefed.analysis.screening.scales import collinear_columns
from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.tables.collinearity import SINGULAR, collinear, correlation

_LEAST_EIGENVALUE = 1e-4


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance over all sites, and regressions on it."""

    matrix: Matrix
    """Positive definite."""
    freedom: Matrix
    """Each cell's degrees of freedom, divided by `inflation`."""
    held: Flags
    """[site, variable]: whether the site holds the column."""
    inflation: float = field(default=1.0, kw_only=True)
    """1 plus the variance of the rows' secret weights. Tests count that many times fewer rows."""

    @classmethod
    def of_sums(cls, session: Session, matrix: Matrix, freedom: Matrix, held: Flags) -> Covariance:
        inflation = 1 + session.scales.blur.overall
        return cls(matrix, freedom / inflation, held, inflation=inflation)

    @classmethod
    def checked(cls, session: Session, matrix: Matrix, freedom: Matrix) -> Covariance:
        """Refuse collinear columns, and mend a matrix that is not positive definite."""
        coverage = session.coverage
        if (marked := collinear(matrix)).any():
            raise collinear_columns(coverage, marked)
        values, vectors = np.linalg.eigh(correlation(matrix))
        if values[0] < SINGULAR:
            loadings = (vectors[:, values < 0] ** 2).sum(axis=1)
            involved = coverage.names(loadings > loadings.max() / 10)
            session.warnings.append(
                f"the summed covariance is not positive definite, mainly in {involved}"
                ": the sites that hold different pairs disagree, or have too few rows. Its negative eigenvalues were "
                "reflected; do not trust the edges at these variables"
            )
            spread = np.sqrt(matrix.diagonal())
            mended = (vectors * np.maximum(np.abs(values), _LEAST_EIGENVALUE)) @ vectors.T
            matrix = correlation(mended) * np.outer(spread, spread)
        return cls.of_sums(session, matrix, freedom, coverage.held[coverage.held.any(axis=1)])

    @cached_property
    def is_complete(self) -> bool:
        return bool(self.held.all())

    @cached_property
    def rows(self) -> float:
        """The degrees of freedom of a typical cell."""
        return float(self.freedom.mean())

    @property
    def unblurred_rows(self) -> float:
        """The same, as the sums were really divided by it."""
        return self.rows * self.inflation

    @cached_property
    def effective_rows(self) -> float:
        """How many complete rows would make regressions as precise as they are here."""
        if self.is_complete:
            return self.rows
        size, precision = len(self.matrix), np.linalg.inv(self.matrix)
        inflation = []
        for outcome in self.rank[:: 1 + size // 30]:
            others = [other for other in range(size) if other != outcome]
            residual = 1 / precision[outcome, outcome]
            # The variances that complete rows would give, read off the inverse.
            ideal = (precision.diagonal() - residual * precision[outcome] ** 2)[others] * residual / self.rows
            inflation.append(np.mean(self.regress(outcome, others)[1] / ideal))
        return max(self.rows / max(float(np.median(inflation)), 1), 10)

    @cached_property
    def rank(self) -> list[int]:
        """An order of the variables for breaking ties, which neither their units nor their given order affect."""
        return [int(node) for node in np.argsort((correlation(self.matrix) ** 2).sum(axis=0), kind="stable")]

    def part(self, kept: Sequence[int]) -> Covariance:
        at = np.ix_(kept, kept)
        return Covariance(self.matrix[at], self.freedom[at], self.held[:, kept], inflation=self.inflation)

    def drawn(self, generator: np.random.Generator) -> Covariance:
        """Return one that chance could as well have given."""
        matrix = self._sampled(generator, rows := self.effective_rows)
        return Covariance(matrix, np.full(matrix.shape, rows), np.ones((1, len(matrix)), bool))

    def regress(self, outcome: int, predictors: Sequence[int]) -> tuple[Matrix, Matrix]:
        """Return the least-squares weights and their variances."""
        chosen = list(predictors)
        block, cross = self.matrix[chosen][:, chosen], self.matrix[chosen, outcome]
        precision = np.linalg.inv(block)
        weights = np.linalg.solve(block, cross)
        if self.is_complete:
            residual = max(self.matrix[outcome, outcome] - weights @ cross, 0)
            return weights, precision.diagonal() * residual / (self.rows - len(chosen))
        return weights, ((precision @ self._score_covariance(outcome, chosen, weights)) * precision).sum(axis=1)

    def _sampled(self, generator: np.random.Generator, rows: float) -> Matrix:
        """Draw from the Wishart distribution. In the order of `rank`, the columns' arrangement does not matter."""
        size = len(self.matrix)
        factor = np.linalg.cholesky(self.matrix[np.ix_(self.rank, self.rank)])[np.argsort(self.rank)]
        bartlett = np.tril(generator.normal(size=(size, size)), -1)
        np.fill_diagonal(bartlett, np.sqrt(generator.chisquare(np.maximum(rows - np.arange(size), 1))))
        return np.asarray((root := factor @ bartlett) @ root.T / rows)

    def _score_covariance(self, outcome: int, predictors: list[int], weights: Matrix) -> Matrix:
        """Return the covariance of the normal equations' errors, by the delta method.

        A site's cells ab and cd covary as (Σac·Σbd + Σad·Σbc) / n. On complete data all but the residual variance
        cancels; where cells come from different sites it does not, and the row count overstates the precision.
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
        """Each kind of site's share of each cell, over √n. A cell's sites count as equally large: sizes are private."""
        kinds, copies = np.unique(self.held, axis=0, return_counts=True)
        holds = kinds[:, :, None] & kinds[:, None, :]
        sites = np.tensordot(copies, holds, 1)
        return np.asarray(holds * np.sqrt(copies[:, None, None] / (sites * self.freedom)))
