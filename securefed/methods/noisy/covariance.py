"""A covariance with noise in it, and regressions whose errors include that noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.methods.linear.covariance import Covariance

_LEAST_SIGNAL = 3.0
"""In standard deviations of the noise: what a combination's variance is raised to if the noise left it smaller."""


@dataclass(frozen=True, eq=False)
class NoisyCovariance(Covariance):
    """With N for `noise`, the noise in the covariance of two combinations a and b has variance aNa · bNb + (aNb)².

    The matrix may be indefinite until it is `mended`.
    """

    noise: Matrix

    @classmethod
    def of(cls, matrix: Matrix, noise: Matrix, rows: float) -> NoisyCovariance:
        return cls(matrix, np.full(matrix.shape, rows), np.ones((1, len(matrix)), bool), noise)

    def mended(self) -> NoisyCovariance:
        """Raise the variances that are near 0 by chance, which a search would take for exact relations."""
        root, values, vectors = self._against_noise
        factor = (root @ vectors) * np.sqrt(np.maximum(values, max(_LEAST_SIGNAL, 1e-9 * values[-1])))
        return self.of(factor @ factor.T, self.noise, self.rows)

    def clear_combinations(self, signal: float) -> Matrix:
        """Return, one in each row, those whose variance is at least so many standard deviations of the noise."""
        root, values, vectors = self._against_noise
        return np.linalg.solve(root.T / math.sqrt(self.noise.diagonal().min()), vectors[:, values >= signal]).T

    def of_combinations(self, weights: Matrix) -> NoisyCovariance:
        """Take one combination of the variables in each row."""
        return self.of(weights @ self.matrix @ weights.T, weights @ self.noise @ weights.T, self.rows)

    def part(self, kept: Sequence[int]) -> NoisyCovariance:
        return self.of_combinations(np.eye(len(self.matrix))[list(kept)])

    def residuals(self, of: Sequence[int], given: Sequence[int]) -> Matrix:
        """Return the combinations that these variables are once the given ones are held fixed."""
        weights, given = np.eye(len(self.matrix))[list(of)], list(given)
        weights[:, given] -= np.linalg.solve(self.matrix[np.ix_(given, given)], self.matrix[np.ix_(given, of)]).T
        return weights

    def swamped(self, signal: float) -> Flags:
        """Mark the variables of the combinations whose variance is under so many standard deviations of the noise."""
        root, values, vectors = self._against_noise
        loadings = np.square(np.linalg.solve(root.T, vectors[:, values < signal])).sum(axis=1) * self.noise.diagonal()
        return np.asarray(loadings > loadings.max() / 4)

    def regress(self, outcome: int, predictors: Sequence[int]) -> tuple[Matrix, Matrix]:
        weights, sampling, noise = self.errors(outcome, predictors)
        return weights, (sampling + noise).diagonal()

    def errors(self, outcome: int, predictors: Sequence[int]) -> tuple[Matrix, Matrix, Matrix]:
        """Return the least-squares weights, and their covariance from sampling and from noise, by the delta method."""
        chosen, (residual,) = list(predictors), self.residuals([outcome], predictors)
        precision = np.linalg.inv(self.matrix[np.ix_(chosen, chosen)])
        sampling = precision * max(residual @ self.matrix @ residual, 0) / max(self.rows - len(chosen), 1)
        shared = precision @ (self.noise @ residual)[chosen]
        noise = precision @ self.noise[np.ix_(chosen, chosen)] @ precision * (residual @ self.noise @ residual)
        return -residual[chosen], sampling, noise + np.outer(shared, shared)

    @cached_property
    def effective_rows(self) -> float:
        """How many rows without noise would estimate a typical partial correlation as precisely."""
        precision = np.linalg.inv(self.matrix)
        blur = np.median((precision @ self.noise @ precision).diagonal() / precision.diagonal())
        return max(1 / (1 / self.rows + float(blur) ** 2), 10)

    def drawn(self, generator: np.random.Generator) -> NoisyCovariance:
        sampled = self._sampled(generator, self.rows)
        square, root = generator.normal(size=sampled.shape), np.linalg.cholesky(self.noise)
        return self.of(sampled + root @ (square + square.T) @ root.T / np.sqrt(2), self.noise, self.rows).mended()

    @cached_property
    def _against_noise(self) -> tuple[Matrix, Matrix, Matrix]:
        """The noise's Cholesky factor, and the eigenvalues and vectors of the matrix once that is divided out."""
        root = np.linalg.cholesky(self.noise)
        return root, *np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, self.matrix).T))
