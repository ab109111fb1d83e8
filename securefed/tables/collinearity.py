"""Finds the columns that others determine."""

import numpy as np

from securefed.arrays import Flags, Matrix

# Below this eigenvalue of a correlation matrix, rounding error would decide the graph.
SINGULAR = 1e-10


def correlation(covariance: Matrix) -> Matrix:
    spread = np.sqrt(covariance.diagonal())
    return np.asarray(covariance / np.outer(spread, spread))


def collinear(covariance: Matrix) -> Flags:
    """Mark the columns that take part in an exact linear relation. Constant columns are not marked."""
    marked = covariance.diagonal() > 0
    values, vectors = np.linalg.eigh(correlation(covariance[np.ix_(marked, marked)]))
    marked[marked] = (vectors[:, np.abs(values) < SINGULAR] ** 2).sum(axis=1) > SINGULAR
    return marked
