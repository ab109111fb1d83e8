"""Tests on the summed features: whether two residuals are independent, and which way the edge between them runs."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from scipy.special import chdtri, expit

from securefed.array_types import Matrix
from securefed.methods.fit_check.statistics import FEATURES, FitSums

LEVEL = 1e-3
"""The chance that the check fails somewhere, although the model holds."""
# If a mix of the features varies in fewer rows than this, its mean is far from Gaussian. A ridge damps such mixes.
_FEWEST_ROWS = 3
# Two Gaussian residuals say nothing of a direction, but by chance they seem to say this much, in standard errors.
_INFORMATION_BY_CHANCE = 5


def threshold(pairs: int) -> float:
    """Return the value of `dependence` above which a pair fails, when so many pairs are tested.

    This is Bonferroni's correction with the number of pairs raised to the power 1.5. Simulation chose that power,
    because the statistic's far tail is heavier than that of χ².
    """
    return float(chdtri(FEATURES**2 - 1, LEVEL / pairs**1.5))


def dependence(asked: FitSums, sums: Mapping[str, Matrix], rows: float) -> Matrix:
    """Return a test statistic for each pair of residuals. If the two are independent, it is at most about χ²(8).

    The statistic is the squared length of the 3 × 3 covariances between the two residuals' features. One of those 9
    dimensions is projected out, because fitting the slope between the two variables has already used it.
    """
    across, (_, earlier), (later, _) = _whitened(asked, sums, rows, _FEWEST_ROWS)
    moved = earlier[:, :, None] * later[:, None, :]
    along = _inner(across, moved) ** 2 / np.maximum(_inner(moved, moved), 1e-300)
    return np.asarray(rows * (_inner(across, across) - along))


def certainty(asked: FitSums, sums: Mapping[str, Matrix], rows: float, slopes: Matrix) -> Matrix:
    """Return for each pair the probability that the edge runs from the earlier variable to the later one.

    It assumes that the model holds, and that both directions were equally likely beforehand.

    Reversing an edge rotates the two residuals by the angle arctan(slope). The features measure by how much the
    residuals are rotated away from independence, and the less Gaussian the residuals are, the more precise that is.
    A rotation by a right angle only swaps the two residuals, and so cannot be seen.

    Args:
        slopes: The slope of the later variable on the earlier one, in standard deviations of their residuals.
    """
    across, (earlier_slope, earlier), (later_slope, later) = _whitened(asked, sums, rows, 1)
    turned = earlier_slope[:, :, None] * later[:, None, :] - earlier[:, :, None] * later_slope[:, None, :]
    length = np.sqrt(np.maximum(_inner(turned, turned), 1e-300))
    angle = (np.arctan(slopes) + math.pi / 4) % (math.pi / 2) - math.pi / 4
    # In standard errors: where the reverse direction would put the score, and where it is.
    reverse = np.maximum(math.sqrt(rows) * length - _INFORMATION_BY_CHANCE, 0) * np.sin(2 * angle) / 2
    score = math.sqrt(rows) * _inner(across, turned) / length
    return np.asarray(expit(reverse**2 / 2 - reverse * score))


def _whitened(
    asked: FitSums, sums: Mapping[str, Matrix], rows: float, ridge: float
) -> tuple[Matrix, tuple[Matrix, Matrix], tuple[Matrix, Matrix]]:
    """Make each residual's features uncorrelated, with variance 1.

    Return three things: the covariances between the two residuals' features, for each pair; and then, for the earlier
    and for the later residual, its features' mean derivatives and their covariances with the residual itself.
    """
    own = np.zeros((len(asked.tested), FEATURES, FEATURES))
    upper = np.triu_indices(FEATURES)
    own[:, *upper] = own[:, *upper[::-1]] = sums["own"]
    whitening = np.linalg.inv(np.linalg.cholesky((own + ridge * np.eye(FEATURES)) / rows))
    slope, loading = ((whitening @ sums[name][:, :, None])[:, :, 0] / rows for name in ("derivatives", "with residual"))
    first, second = np.searchsorted(asked.tested, np.transpose(asked.pairs))
    across = whitening[first] @ sums["across"] @ whitening[second].swapaxes(1, 2) / rows
    return across, (slope[first], loading[first]), (slope[second], loading[second])


def _inner(first: Matrix, second: Matrix) -> Matrix:
    return np.asarray((first * second).sum(axis=(1, 2)))
