"""Estimates how far a residual is from Gaussian, from sums that the sites can add.

The tangent t = tanh(0.6 u) maps a standardised residual u into (−1, 1). Of all the densities of t that have the summed
moments, the estimate takes the one with the largest entropy. DirectLiNGAM's two moments are enough for a residual that
is nearly Gaussian, but they misjudge the very skewed residuals that a curve leaves behind.
"""

import math

import numpy as np
from numpy.polynomial import legendre
from scipy.special import logsumexp, softmax

from securefed.array_types import Matrix

_DEGREE = 8
MOMENTS = _DEGREE + 1
"""The powers of t, and log cosh(0.6 u), by which the entropy of u follows from that of t."""
_SLOPE = 0.6
_RIDGE = 1e-5
"""Keeps the density finite if the residual has a sharp edge, or few values."""
_NEWTON_STEPS = 30

_POINTS, _POINT_WEIGHTS = legendre.leggauss(60)
# Newton's method works in Legendre polynomials of variance 1, which are far less collinear than powers.
_OF_POWERS = np.array(
    [
        np.pad(legendre.leg2poly([0] * degree + [math.sqrt(2 * degree + 1)]), (0, _DEGREE - degree))
        for degree in range(1, _DEGREE + 1)
    ]
)
_AT_POINTS = np.vander(_POINTS, _DEGREE + 1, increasing=True) @ _OF_POWERS.T
_PRODUCTS_AT_POINTS = (_AT_POINTS[:, :, None] * _AT_POINTS[:, None, :]).reshape(len(_POINTS), -1)


def moment_sums(residuals: Matrix, weights: Matrix) -> Matrix:
    """Take standardised residuals [residual, row], and return the weighted sums [residual, moment]."""
    sums = np.empty((len(residuals), MOMENTS))
    tangent = np.tanh(_SLOPE * residuals)
    # log cosh x = |x| − log(1 + |tanh x|), which cannot overflow.
    sums[:, -1] = (_SLOPE * np.abs(residuals) - np.log1p(np.abs(tangent))) @ weights
    power = np.ones_like(tangent)
    for degree in range(_DEGREE):
        power *= tangent
        sums[:, degree] = power @ weights
    return sums


def negentropies(means: Matrix) -> Matrix:
    """Take `moment_sums` divided by the rows, and return by how many nats each entropy is below a Gaussian's."""
    moments = _OF_POWERS[:, 0] + means[:, :-1] @ _OF_POWERS[:, 1:].T
    entropy = _largest_entropy(moments) + 2 * means[:, -1] - math.log(_SLOPE)
    return np.asarray(math.log(2 * math.pi * math.e) / 2 - entropy)


def _largest_entropy(moments: Matrix) -> Matrix:
    """Minimise log ∫ exp(θ·P(t)) dt − θ·moments over θ, which is the dual of maximising the entropy."""
    theta = np.zeros_like(moments)
    for _ in range(_NEWTON_STEPS):
        density = softmax(theta @ _AT_POINTS.T + np.log(_POINT_WEIGHTS), axis=1)
        fitted = density @ _AT_POINTS
        gradient = fitted - moments + _RIDGE * theta
        hessian = (density @ _PRODUCTS_AT_POINTS).reshape(-1, _DEGREE, _DEGREE) - fitted[:, :, None] * fitted[
            :, None, :
        ]
        step = np.linalg.solve(hessian + _RIDGE * np.eye(_DEGREE), gradient[:, :, None])[:, :, 0]
        decrement = np.sqrt(np.abs((step * gradient).sum(axis=1, keepdims=True)))
        theta -= step / (1 + decrement)
    normaliser = logsumexp(theta @ _AT_POINTS.T, axis=1, b=_POINT_WEIGHTS)
    return np.asarray(normaliser - (theta * moments).sum(axis=1) + _RIDGE / 2 * np.square(theta).sum(axis=1))
