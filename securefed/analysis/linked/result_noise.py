"""The noise that the coordinator adds to a blurred result, because a site that reads it knows who its patients are.

The weights' noise is in proportion to the data. That leaves two kinds of number too sharp.

    a count of two flags    If an arm has 12 events, the weights hardly blur that count. One more patient's event would
                            show in it, in the slope, and in the slope's robust error.
    a robust error          The patient with a site's farthest value has a large share of it, so it shows the size of
                            that patient's residual. And if one residual is large, the errors show its patient's values.

Each count gets its noise once, and every number of a result follows from the noisy counts. A number with other noise,
or with none, would give a second look at the count.
"""

import hmac
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtri

from securefed.analysis.linked import own_columns
from securefed.analysis.linked.moments import LinkedMoments
from securefed.analysis.linked.own_columns import Findings
from securefed.array_types import Matrix
from securefed.disclosure.blurring import COUNT_NOISE
from securefed.errors import InputError
from securefed.protocol.question import packed


class ResultNoise:
    """Adds nothing if totals are exact.

    Args:
        secret: A key that only the coordinator has. The noise also depends on the covariance, and on nothing that
            changes when an analysis is repeated. So repeating cannot average the noise away.
        upper_values: As in `FlagCounts`.
        outliers: For each column, the share of its squared residuals that an outlier has.

    Attributes:
        scatter: The sums of products of the centred terms, with the noise in the counts.
    """

    def __init__(
        self,
        secret: bytes,
        moments: LinkedMoments,
        upper_values: Matrix,
        findings: Mapping[str, Findings],
        outliers: Mapping[str, float],
    ) -> None:
        self._moments, self._upper_values, self._findings, self._outliers = moments, upper_values, findings, outliers
        self._is_blurred = moments.plan.is_weighted
        exact = moments.scatter
        self._secret = hmac.digest(secret, exact.tobytes(), "sha256")

        columns = np.array([term.column for term in moments.terms])
        self._one_patient = np.outer(upper_values, upper_values) * (columns[:, None] != columns) * self._is_blurred
        self._pairs = np.argwhere(np.triu(self._one_patient))
        self._moved = np.zeros_like(exact)
        for first, second in self._pairs.tolist():
            self._moved[first, second] = self._moved[second, first] = COUNT_NOISE * ndtri(self._uniform(first, second))
        while np.linalg.eigvalsh(exact + self._moved * self._one_patient)[0] <= 0:
            self._moved /= 2  # flags that are nearly collinear have room for only so much
        self.scatter = exact + self._moved * self._one_patient

    def in_counts(self, first: Matrix, second: Matrix) -> Matrix:
        """Return the noise in the sum of each combination of the terms in `first` times the combination `second`."""
        return np.asarray(first @ (self._moved * self._one_patient) @ second)

    def variances(self, first: Matrix, second: Matrix) -> Matrix:
        """Return the variance of each number of `in_counts`."""
        a, b = self._pairs.T
        of_pairs = (first[:, a] * second[b] + first[:, b] * second[a]) * self._one_patient[a, b]
        return np.asarray(COUNT_NOISE**2 * np.square(of_pairs).sum(axis=1))

    def on_squares(self, means: Matrix, causes: Matrix, effects: Matrix, slopes: Sequence[tuple[str, str]]) -> Matrix:
        """Add noise to the mean products of squares behind robust errors.

        Beside the counts' noise, each mean grows by a factor whose logarithm is uniform. Its standard deviation is the
        largest share that one patient may have in the mean. An outlier's share counts once for each error that could
        show something of its row.

        Args:
            causes, effects: [slope, term]: the two combinations whose squares were multiplied.
            slopes: The columns of each slope's cause and effect.
        """
        if not self._is_blurred:
            return means
        noisy = np.maximum(means + self._squares_of_moved(causes, effects) / self._moments.rows, means / 10)
        for at, (cause, effect) in enumerate(slopes):
            of_outlier = self._outliers[effect] * math.sqrt(len(self._moments.terms) - 1)
            spread = max(self._findings[cause].share_of_fourth_powers, min(of_outlier, 1))
            noisy[at] *= math.exp(math.sqrt(12) * spread * self._uniform(cause, effect))
        return noisy

    def objection(self, outcome: str) -> InputError | None:
        """Refuse an outcome whose outlier moves so many slopes that they would say which patient that is."""
        share, slopes = self._outliers[outcome], len(self._moments.terms) - 1
        if self._is_blurred and share * slopes > (1 - share) * math.log(self._moments.rows) / 2:
            return own_columns.too_far(repr(outcome))
        return None

    def _squares_of_moved(self, causes: Matrix, effects: Matrix) -> Matrix:
        """The noise moves patients from the mixed cells of two flags' table to the other two. Sum what that changes."""
        means, total = self._moments.means, np.zeros(len(causes))
        for pair in self._pairs:
            for has_flags, sign in (((0, 0), 1), ((0, 1), -1), ((1, 0), -1), ((1, 1), 1)):
                centred = has_flags * self._upper_values[pair] - means[pair]  # the other terms stay at their means
                total += (
                    sign * self._moved[*pair] * np.square((causes[:, pair] @ centred) * (effects[:, pair] @ centred))
                )
        return total

    def _uniform(self, *purpose: object) -> float:
        return (int.from_bytes(hmac.digest(self._secret, packed(purpose), "sha256")[:4]) + 0.5) / 2**32
