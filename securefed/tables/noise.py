"""What a statistic may ask of the blurring. This class leaves totals exact; `disclosure/` has the one that blurs."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Flags, Matrix
from securefed.names import key

NoiseLabels = NDArray[np.uint64]
"""Each names what a count is of. See `noise_label`."""


class Weights(NamedTuple):
    values: Matrix
    variances: Matrix
    """Of each row's weight."""


class Blur:
    """The weights of a site's rows, and the noise for its counts. In this class every weight is 1, and noise is 0."""

    def __init__(self, rows: int) -> None:
        self._row_count = rows

    @cached_property
    def weights(self) -> Weights:
        """For a statistic of all the question's columns."""
        return self._ones()

    def weights_of(self, names: Sequence[str]) -> Weights:
        """Return lighter weights, for a mean that reads only these columns."""
        return self._ones()

    def for_exact_number(self, outcome: str, *others: str) -> Weights:
        """Return weights of 1, unless an exact number about this outcome was sent for nearly the same rows.

        The treatment and any time follow the outcome.
        """
        return self._ones()

    def for_exact_count(self, column: str, *others: str) -> Weights:
        """The same, for the counts of a column's levels. Counts over all rows that have not changed stay exact."""
        return self._ones()

    def count_noise(self, labels: NoiseLabels, is_shared: bool = True) -> Matrix:
        """Return noise to add to counts of people: this site's share of it, or else all of it."""
        return np.zeros(np.shape(labels))

    def presence(self, marks: Flags, labels: NoiseLabels) -> Matrix:
        """Return numbers whose totals say whether any site has each mark. Blurred, they do not say how many sites."""
        return np.asarray(marks, float)

    def counts_as_site(self, column: str | None = None, level: int | None = None) -> bool:
        """Say whether this site adds to exact counts of sites: at all, or for a column or one of its levels."""
        return True

    def people_isolated(self, column: str) -> list[float]:
        """See `IsolatedPeople`."""
        return []

    def _ones(self) -> Weights:
        return Weights(np.ones(self._row_count), np.zeros(self._row_count))


def noise_label(column: str, level: int | None, purpose: str = "") -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(repr((key(column), level, purpose)).encode()).digest()[:8]))


def noise_labels(column: str, levels: Iterable[int | None], purpose: str = "") -> NoiseLabels:
    return np.array([noise_label(column, level, purpose) for level in levels], np.uint64)
