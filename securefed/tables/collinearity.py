"""Finds collinear columns, and measures by its leverage how far each row stands out among several columns."""

import numpy as np

from securefed.array_types import Flags, Matrix

SINGULAR = 1e-10
"""An eigenvalue of a correlation matrix below this counts as 0. It is mostly rounding error."""


def correlation(covariance: Matrix) -> Matrix:
    spread = np.sqrt(covariance.diagonal())
    return np.asarray(covariance / np.outer(spread, spread))


def leverages(values: Matrix) -> Matrix:
    """Return each row's leverage in a regression on these columns and an intercept. Columns may be collinear."""
    centred = values - values[0]  # so that a constant column centres to exactly 0
    centred -= centred.mean(axis=0)
    scatter = centred.T @ centred
    spread = np.sqrt(scatter.diagonal())
    spread[spread == 0] = np.inf
    sizes, axes = np.linalg.eigh(scatter / np.outer(spread, spread))
    whitening = axes[:, sizes > SINGULAR] / np.sqrt(sizes[sizes > SINGULAR]) / spread[:, None]
    whitened = whitening.T @ centred.T
    return np.asarray(np.einsum("ij,ij->j", whitened, whitened) + 1 / len(values))


def collinear(covariance: Matrix) -> Flags:
    """Mark the columns that take part in an exact linear relation. Constant columns are not marked."""
    marked = covariance.diagonal() > 0
    values, vectors = np.linalg.eigh(correlation(covariance[np.ix_(marked, marked)]))
    marked[marked] = (vectors[:, np.abs(values) < SINGULAR] ** 2).sum(axis=1) > SINGULAR
    return marked
