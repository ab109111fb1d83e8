"""A covariance with noise in it, and regressions whose errors include that noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.forking import cached_property
from securefed.methods.linear.covariance import Covariance

CLEAR = 4.0
"""A noisy number is clearly more than noise if it is at least this many standard deviations of the noise."""
_LEAST_SIGNAL = 3.0
"""`regularised` raises each variance to at least this many standard deviations of the noise."""


@dataclass(frozen=True, eq=False)
class NoisyCovariance(Covariance):
    """A covariance whose entries have differential privacy's noise. It need not be positive definite.

    The matrix N in `noise` describes that noise for any linear combinations a and b of the variables: the noise in
    their covariance has variance (aNa)(bNb) + (aNb)².

    Clipping may have moved the matrix too. `clipping` holds pairs of vectors (p, q), each of which stands for an
    independent error of about pq' + qp'.
    """

    noise: Matrix
    clipping: Matrix
    """[error, 2, variable]"""

    @classmethod
    def of(cls, matrix: Matrix, noise: Matrix, rows: float, clipping: Matrix | None = None) -> NoisyCovariance:
        if clipping is None:
            clipping = np.zeros((0, 2, len(matrix)))
        return cls(matrix, np.full(matrix.shape, rows), np.ones((1, len(matrix)), bool), noise, clipping)

    def regularised(self) -> NoisyCovariance:
        """Return a positive definite covariance.

        The noise can push the variance of some combination to near 0, which a search would take for an exact relation.
        """
        root, values, vectors = self._against_noise
        factor = (root @ vectors) * np.sqrt(np.maximum(values, max(_LEAST_SIGNAL, 1e-9 * values[-1])))
        return self.of(factor @ factor.T, self.noise, self.rows, self.clipping)

    def clear_combinations(self, signal: float) -> Matrix:
        """Return the directions in which the data vary clearly more than the noise does.

        Each row is a linear combination of the variables, whose variance is at least `signal` standard deviations of
        the noise in that variance.
        """
        root, values, vectors = self._against_noise
        return np.linalg.solve(root.T / math.sqrt(self.noise.diagonal().min()), vectors[:, values >= signal]).T

    def of_combinations(self, weights: Matrix) -> NoisyCovariance:
        """Return the covariance of linear combinations of the variables, of which `weights` has one in each row."""
        matrix, noise = weights @ self.matrix @ weights.T, weights @ self.noise @ weights.T
        return self.of(matrix, noise, self.rows, self.clipping @ weights.T)

    def part(self, kept: Sequence[int]) -> NoisyCovariance:
        return self.of_combinations(np.eye(len(self.matrix))[list(kept)])

    def residuals(self, of: Sequence[int], given: Sequence[int]) -> Matrix:
        """Return the residuals of some variables on the `given` variables, as one combination in each row."""
        weights, given = np.eye(len(self.matrix))[list(of)], list(given)
        weights[:, given] -= np.linalg.solve(self.matrix[np.ix_(given, given)], self.matrix[np.ix_(given, of)]).T
        return weights

    def swamped(self, signal: float) -> Flags:
        """Mark the variables that the noise swamps.

        They are the main parts of any combination whose variance is less than `signal` times the size of the noise.
        """
        root, values, vectors = self._against_noise
        loadings = np.square(np.linalg.solve(root.T, vectors[:, values < signal])).sum(axis=1) * self.noise.diagonal()
        return np.asarray(loadings > loadings.max() / 4)

    def swamped_among(self, names: Sequence[str]) -> list[str]:
        """Return the names of the variables that do not clearly show through the noise, given all their names."""
        return list(compress(names, self.swamped(CLEAR)))

    def regress(self, outcome: int, predictors: Sequence[int]) -> tuple[Matrix, Matrix]:
        weights, sampling, noise = self.errors(outcome, predictors)
        return weights, (sampling + noise).diagonal()

    def errors(self, outcome: int, predictors: Sequence[int]) -> tuple[Matrix, Matrix, Matrix]:
        """Return the least-squares weights, and their covariance from sampling and from privacy, by the delta method.

        The covariance from privacy is that of the noise and of the clipping.
        """
        chosen = list(predictors)
        (residual,) = self.residuals([outcome], predictors)
        precision = np.linalg.inv(self.matrix[np.ix_(chosen, chosen)])
        sampling = precision * max(residual @ self.matrix @ residual, 0) / max(self.rows - len(chosen), 1)
        shared = precision @ (self.noise @ residual)[chosen]
        noise = precision @ self.noise[np.ix_(chosen, chosen)] @ precision * (residual @ self.noise @ residual)
        first, second = self.clipping.swapaxes(0, 1)
        moved = (first * (second @ residual)[:, None] + second * (first @ residual)[:, None])[:, chosen] @ precision
        return -residual[chosen], sampling, noise + np.outer(shared, shared) + moved.T @ moved

    @cached_property
    def effective_rows(self) -> float:
        """How many rows without noise would estimate a typical partial correlation as precisely."""
        precision = np.linalg.inv(self.matrix)
        relative_noise = np.median((precision @ self.noise @ precision).diagonal() / precision.diagonal())
        return max(1 / (1 / self.rows + float(relative_noise) ** 2), 10)

    def drawn(self, generator: np.random.Generator) -> NoisyCovariance:
        sampled = self._sampled(generator, self.rows)
        square, root = generator.normal(size=sampled.shape), np.linalg.cholesky(self.noise)
        first, second = self.clipping.swapaxes(0, 1)
        moved = (first.T * generator.normal(size=len(first))) @ second
        matrix = sampled + root @ (square + square.T) @ root.T / np.sqrt(2) + moved + moved.T
        return self.of(matrix, self.noise, self.rows, self.clipping).regularised()

    @cached_property
    def _against_noise(self) -> tuple[Matrix, Matrix, Matrix]:
        """The noise's Cholesky factor, and the eigenvalues and vectors of the matrix once that is divided out."""
        root = np.linalg.cholesky(self.noise)
        return root, *np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, self.matrix).T))
