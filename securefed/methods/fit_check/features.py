"""What the summed features say of each pair of residuals: whether they are independent, and in which direction."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from scipy.special import chdtri, expit

from securefed.array_types import Matrix
from securefed.methods.fit_check.statistics import FEATURES, FitSums

LEVEL = 1e-3
# A mix of the features that varies in fewer than about this many rows has no Gaussian mean, and is damped.
_FEWEST_ROWS = 3
# The length that the information of two Gaussian residuals reaches by chance, in standard errors.
_INFORMATION_BY_CHANCE = 5


def threshold(pairs: int) -> float:
    """Return the dependence above which a pair fails.

    It is Bonferroni's with the count raised to a power, which simulation chose: the far tail is heavier than χ²'s.
    """
    return float(chdtri(FEATURES**2 - 1, LEVEL / pairs**1.5))


def dependence(asked: FitSums, sums: Mapping[str, Matrix], rows: float) -> Matrix:
    """Return for each pair a statistic that is near χ² with 8 degrees of freedom, or below, if they are independent.

    Least squares has moved the later residual along the earlier one, so that one direction of the 9 is taken out.
    """
    across, (_, earlier), (later, _) = _whitened(asked, sums, rows, _FEWEST_ROWS)
    moved = earlier[:, :, None] * later[:, None, :]
    along = _inner(across, moved) ** 2 / np.maximum(_inner(moved, moved), 1e-300)
    return np.asarray(rows * (_inner(across, across) - along))


def certainty(asked: FitSums, sums: Mapping[str, Matrix], rows: float, slopes: Matrix) -> Matrix:
    """Return for each pair the chance that its direction is right, if the model holds and both were as likely before.

    Args:
        slopes: Of the later variable on the earlier, in standard deviations of their residuals.

    The reverse direction has the same two residuals, turned by arctan(slope). The features show how far they are
    from turned, the more precisely the less Gaussian they are. A quarter turn only swaps them, and shows nothing.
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

    Return the pairs' covariances; and for each end the features' mean derivatives and covariances with the residual.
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
