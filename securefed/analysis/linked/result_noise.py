"""The noise that the coordinator adds to a blurred result, because a site that reads it knows who its patients are.

The weights' noise is in proportion to the data. That leaves two kinds of number too sharp.

    a count of two flags    If an arm has 12 events, the weights hardly blur that count. One more patient's event would
                            show in it, and in the slope.
    a robust error          The patient with a site's farthest value has a large share of it, so it shows the size of
                            that patient's residual.
"""

import hmac
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtri

from securefed.analysis.linked.own_columns import Findings
from securefed.array_types import Matrix
from securefed.crypto.stream import Stream
from securefed.disclosure.blurring import COUNT_NOISE
from securefed.protocol.question import packed

_MOST_OF_AN_OUTLIER = 0.3


class ResultNoise:
    """Draws nothing but zeros if totals are exact.

    Args:
        secret: A key that only the coordinator has. It depends on the opened moments, and on nothing that changes
            when an analysis is repeated. So repeating cannot average the noise away.
        outliers: For each column, the share of its squared residuals that an outlier has.
    """

    def __init__(
        self, secret: bytes, is_blurred: bool, findings: Mapping[str, Findings], outliers: Mapping[str, float]
    ) -> None:
        self._secret, self._is_blurred, self._findings, self._outliers = secret, is_blurred, findings, outliers
        self.spread_of_counts = COUNT_NOISE if is_blurred else 0.0

    def for_counts(self, outcome: str, count: int) -> Matrix:
        """Return noise, in patients, for the number of this outcome's events at each of `count` flags."""
        return np.asarray(self.spread_of_counts * ndtri(self._uniform(["counts", outcome], count)))

    def on_squares(self, squares: Matrix, slopes: Sequence[tuple[str, str]]) -> Matrix:
        """Add noise to the sums behind robust errors, given the columns of each slope's cause and effect.

        The noise only ever widens an interval. Its logarithm is uniform, and has as its standard deviation the largest
        share that one patient may have in the sum.
        """
        if not self._is_blurred:
            return squares
        shares = [max(self._findings[cause].share_of_fourth_powers, self._outliers[effect]) for cause, effect in slopes]
        uniform = self._uniform(["squares", squares.tobytes()], len(squares))
        return np.asarray(squares * np.exp(math.sqrt(12) * np.array(shares) * uniform))

    def hides_outlier(self, outcome: str, covariates: int) -> bool:
        """Say whether the noise is enough if so many covariates have errors. Together they could spell out one row."""
        return self._outliers[outcome] * math.sqrt(covariates) <= _MOST_OF_AN_OUTLIER

    def _uniform(self, purpose: object, count: int) -> Matrix:
        stream = Stream(hmac.digest(self._secret, packed(purpose), "sha256"))
        return np.asarray((stream.read(4 * count).view("<u4") + 0.5) / 2**32)
