"""The noise that the coordinator adds to a blurred result, so that no site can solve it for another site's values.

The weights hide nothing from the sites, which know them. A site that holds ten covariates can read ten coefficients as
ten equations in another site's outcome. If that outcome is rare and the equations are exact to 15 digits, only one set
of cases fits them. With this noise, each equation keeps only a few bits.

A robust error is one more equation, in the squared residuals. The patient with a site's farthest value has a large
share of it, and the site knows who that is. So robust errors get noise of the size of that share.
"""

import hmac
import math

import numpy as np
from scipy.special import ndtri

from securefed.array_types import Matrix
from securefed.crypto.stream import Stream

SHARE_OF_WEIGHTS = 0.25
"""The noise in the covariance, as a share of the variance that the weights add."""
MOST_FOR_ROBUST_ERRORS = 0.25
"""If one patient has a larger share of a column's fourth powers, the noise would make its robust error useless."""


class ResultNoise:
    """The same numbers always get the same noise, so that repeating an analysis cannot average it away.

    Args:
        secret: A key that only the coordinator has.
        variance: That of the rows' weights.
    """

    def __init__(self, secret: bytes, variance: float) -> None:
        self._secret, self._variance = secret, variance

    def on_scatter(self, scatter: Matrix, rows: int) -> Matrix:
        """Add noise that has the shape of sampling error, so that nearly exact relations stay as exact as they are."""
        if not self._variance:
            return scatter
        draws = self._draws(scatter)
        error = (draws + draws.T) * math.sqrt(SHARE_OF_WEIGHTS * self._variance / (2 * rows))
        root = np.linalg.cholesky(scatter) @ (np.eye(len(scatter)) + error / 2)
        return np.asarray(root @ root.T)

    def on_squares(self, squares: Matrix, shares: Matrix) -> Matrix:
        """Add noise to the sums behind robust errors, given the farthest patient's share in each."""
        if not self._variance:
            return squares
        spreads = np.maximum(1.5 * shares, min(self._variance / 2, 0.2))
        return np.asarray(squares * np.exp(spreads * self._draws(squares) - spreads**2 / 2))

    def _draws(self, values: Matrix) -> Matrix:
        stream = Stream(hmac.digest(self._secret, values.tobytes(), "sha256"))
        return np.asarray(ndtri((stream.read(4 * values.size).view("<u4") + 0.5) / 2**32).reshape(values.shape))
