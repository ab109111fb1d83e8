"""Shrinks the slopes of AIPW's outcome models, so that their differences predict effects and not noise.

Overfitted slopes hardly harm an average effect. But one person's effect is a difference between two arms' predictions,
and so carries the noise of every slope of both models.

Each arm's slopes are taken to be common slopes plus that arm's own departures from them. Both get a ridge penalty,
whose size maximises the marginal likelihood (empirical Bayes, by MacKay's updates). The penalty fades where the data
are strong. All of this needs only the information matrices that the fits have already summed.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.linalg import block_diag

from securefed.array_types import Flags, Indices, Matrix

_MOST_UPDATES = 200
_SETTLED = 1e-4
"""The updates stop when no coefficient moves by more than so many standard errors."""
_FIRST_VARIANCE, _LEAST_VARIANCE, _LARGEST_VARIANCE = 100, 1e-8, 1e8
"""Prior variances, in squared standard errors."""
_DETERMINED = 1e-9


def shrunk(slopes: Matrix, precisions: Sequence[Matrix], columns: Sequence[Hashable], is_curve: Flags) -> Matrix:
    """Return the posterior means of the slopes, as [arm, term].

    Args:
        slopes: The fitted slopes, as [arm, term].
        precisions: For each arm, the inverse of its slopes' covariance. It may be singular.
        columns: What each term is made from. The terms of one column are shrunk together.
        is_curve: Marks the terms that bend a column's straight line. They get penalties of their own.
    """
    basis = _standardising_basis(np.sum(precisions, axis=0), columns)
    if not basis.any():
        return np.zeros_like(slopes)
    arms = len(slopes)
    # The coefficients are the common ones, and then each arm's departures.
    to_slopes = np.kron(np.column_stack([np.ones(arms), np.eye(arms)]), basis)
    precision = block_diag(*precisions)
    penalties = np.concatenate([1 * is_curve, np.tile(2 + is_curve, arms)])
    coefficients = _ridge(to_slopes.T @ precision @ to_slopes, to_slopes.T @ precision @ slopes.ravel(), penalties)
    return np.asarray(to_slopes @ coefficients).reshape(slopes.shape)


def _standardising_basis(precision: Matrix, columns: Sequence[Hashable]) -> Matrix:
    """Return [term, direction]: each term less what its column's earlier terms explain, scaled to a precision of 1.

    A spline's pieces nearly repeat each other, and a ridge on the pieces themselves would flatten every curve. A term
    that adds nothing gets a direction of zeros.
    """
    basis = np.zeros_like(precision)
    for at, column in enumerate(columns):
        earlier = basis[:, [other for other in range(at) if columns[other] == column]]
        direction = -earlier @ (earlier.T @ precision[:, at])
        direction[at] += 1
        size = direction @ precision @ direction
        if size > _DETERMINED * max(precision[at, at], 1):
            basis[:, at] = direction / np.sqrt(size)
    return basis


def _ridge(information: Matrix, score: Matrix, penalties: Indices) -> Matrix:
    """Return the posterior means. Coefficients with the same number in `penalties` share one prior variance."""
    variances = np.full(penalties.max() + 1, float(_FIRST_VARIANCE))
    means: Matrix = np.zeros(len(score))
    for _ in range(_MOST_UPDATES):
        spreads = np.sqrt(variances[penalties])
        left_to_prior = np.linalg.inv(np.eye(len(score)) + information * np.outer(spreads, spreads))
        previous, means = means, spreads * (left_to_prior @ (spreads * score))
        if np.abs(means - previous).max() < _SETTLED:
            break
        determined = np.bincount(penalties, 1 - left_to_prior.diagonal())
        variances = np.bincount(penalties, means**2) / np.maximum(determined, 1e-12)
        variances = np.clip(variances, _LEAST_VARIANCE, _LARGEST_VARIANCE)
    return means
